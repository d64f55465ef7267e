# For a GPU and hours of motion capture. This config has not run on one.
recipe: motion
batch_size: 256
workers: 4
task: {window: 120, width: 512, layers: 12, sampling_steps: 8}
optim: {lr: 1.0e-3, warmup: 1000}
eval: {every: 2000, patience: 10}
log: {gradients_every: 2000}
media: {val_every: 10000}
phases:
  clean: {steps: 100000, task: {faults: false}}
  noisy: {steps: 30000, from_best: true, freeze: ["blocks.[0-3]"], optim: {lr: 2.0e-4}}
