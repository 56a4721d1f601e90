# Table 2: Table 1's attacks, against convolutional networks.
extends: table1
out: runs/table2
targets:
  - inception_v3.tf_in1k
  - inception_v4.tf_in1k
  - inception_resnet_v2.tf_in1k
  - inception_resnet_v2.tf_ens_adv_in1k
  - mobilevitv2_100.cvnets_in1k
