# The simulation's own parameters.
points: 256   # along each side of the unit square
steps: 400

# hpcdev reads this section and leaves the rest alone.
hpcdev:
  deviceOffset: 0
  deviceCount: all
  onNoDevice: cpu   # without a GPU, compute on the host
