# Table 3: the ablation of the three modules. The paper gives the mean over the base attacks.
extends: paper
out: runs/table3
grid:
  base: [i, mi, di, ti]
  strategies: [none, [mhd, ass, mfm]]
  reweight: [false, true]
  enlarge: [false, true]
