# What `vea demo` runs, sized for two minutes on two CPU cores.
extends: small
labels: none
crop: 1
limit: 12
steps: 5
n_calls: 4
sample_size: 2
grid:
  method: [ens, vea]
