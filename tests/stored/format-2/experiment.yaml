# What wrote the files in out/.
models:
  one:
    architecture: vit_tiny_patch16_224
    arguments: &toy {img_size: 16, patch_size: 4, embed_dim: 8, depth: 1, num_heads: 2}
    classes: 10
    checkpoint: one.safetensors
  two: {architecture: vit_tiny_patch16_224, arguments: *toy, classes: 10, checkpoint: two.safetensors}
  bright: {module: "toys:Brightness"}
source: photos
labels: photos/labels.csv
size: 16
surrogates: [one, two]
targets: [bright]
steps: 2
n_calls: 2
sample_size: 2
shard_size: 2
precision: 32
accelerator: cpu
out: out
