# Figure 2: each surrogate's loss over the steps, without and with reweighting.
extends: paper
out: runs/figure2
# The surrogates are also the target models, for the white-box attack success rates.
targets:
  - vit_base_patch16_224.augreg_in21k_ft_in1k
  - pit_b_224.in1k
  - deit_base_distilled_patch16_224.fb_in1k
  - visformer_small.in1k
strategies: none
enlarge: false
grid:
  reweight: [false, true]
