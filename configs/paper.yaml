# The paper's models and sizes, with one run of vea. Each table and figure extends this.
# Seven of its target models are not in timm; docs/paper.md says how to add them.
surrogates:
  - vit_base_patch16_224.augreg_in21k_ft_in1k
  - pit_b_224.in1k
  - deit_base_distilled_patch16_224.fb_in1k
  - visformer_small.in1k
targets:
  - cait_s24_224.fb_dist_in1k
  - tnt_s_legacy_patch16_224.in1k
  - levit_256.fb_dist_in1k
  - convit_base.fb_in1k
  - inception_v3.tf_in1k
  - inception_v4.tf_in1k
  - inception_resnet_v2.tf_in1k
  - inception_resnet_v2.tf_ens_adv_in1k
  - mobilevitv2_100.cvnets_in1k
limit: 1000
epsilon: 16/255
steps: 10
n_calls: 50
sample_size: 100
out: runs/paper
