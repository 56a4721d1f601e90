# Table 4: each method's compute cost. The report's cost table is per image.
extends: paper
out: runs/table4
grid:
  method: [ens, svre, adaea, smer, vea]
