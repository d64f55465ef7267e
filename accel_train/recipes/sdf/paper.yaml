# NGLOD's sizes: 32 features, a decoder of 128 units, and 100 epochs of 500,000 fresh points. Not yet run on a GPU.
recipe: sdf
epochs: 100
batch_size: 512
task: {levels: 6, first_resolution: 4, channels: 32, log2_rows: 22, width: 128, points: 500000}
data: {redraw_every: 1}
optim: {lr: 1.0e-3, schedule: constant}
eval: {every_epochs: 25}
