# Figure 4: each augmentation strategy alone, and each left out.
extends: paper
out: runs/figure4
grid:
  - {base: [i, mi, di, ti], method: ens}
  - base: [i, mi, di, ti]
    strategies: [mhd, ass, mfm, [ass, mfm], [mhd, mfm], [mhd, ass], [mhd, ass, mfm]]
