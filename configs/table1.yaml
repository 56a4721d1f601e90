# Table 1: each method on each base attack, against vision transformers.
extends: paper
out: runs/table1
targets:
  - cait_s24_224.fb_dist_in1k
  - tnt_s_legacy_patch16_224.in1k
  - levit_256.fb_dist_in1k
  - convit_base.fb_in1k
grid:
  base: [i, mi, di, ti]
  method: [ens, svre, adaea, smer, vea]
