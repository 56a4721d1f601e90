# The small ensemble, which runs on a laptop. After another config, it overrides that one's sizes:
#   vea run --config table1 --config small --source IMAGES
surrogates:
  - vit_tiny_patch16_224.augreg_in21k_ft_in1k
  - deit_tiny_patch16_224.fb_in1k
targets:
  - resnet18.a1_in1k
  - resnet50.a1_in1k
  - vit_base_patch16_224
limit: 64
epsilon: 8/255
n_calls: 12
sample_size: 24
