# Attack success rate by compute cost for all six methods, on the small ensemble.
extends: small
out: runs/plus
grid:
  - {method: [ens, svre, adaea, smer]}
  - {method: vea, base: [mi, di, mi+di]}
  - {method: vea-plus, passes: [4, 8, 15, 30, 60]}
