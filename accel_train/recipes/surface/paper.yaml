# Neuralangelo's sizes, for a GPU with plenty of memory. This config has not run on one.
recipe: surface
steps: 500000
batch_size: 512
ema_decay: 0.9999
task: {levels: 16, first_levels: 4, growth_share: 0.12, resolutions: [32, 2048], channels: 8, log2_rows: 22, width: 256, mesh_resolution: 1024}
optim: {lr: 1.0e-3, weight_decay: 0.01, warmup: 5000, schedule: milestones, milestones: [300000, 400000]}
loss_weights: {eikonal: 0.1, curvature: 5.0e-4}
loss_schedules: {curvature: {name: exponential, warmup: 5000, final: 0.01}}
eval: {every: 25000}
checkpoint: {every_minutes: 20}
