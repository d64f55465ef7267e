# VGGT's sizes, for many GPUs: 24 pairs of blocks of width 1024 on DINOv2-L. This config has not run on any.
# The encoder gets 14 pixels for each 8 of `size`: 518 × 392 here.
recipe: multiview
steps: 160000
batch_size: 64
micro_batch_size: 1
workers: 4
task: {size: [296, 224], frames: [2, 24], width: 1024, layers: 24, encoder: facebook/dinov2-large, repeat_reversed: true}
optim: {name: adamw, lr: 2.0e-4, warmup: 8000}
eval: {every: 5000, samples: 256}
checkpoint: {every_minutes: 30}
