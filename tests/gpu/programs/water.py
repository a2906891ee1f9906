"""OpenMM on a box of water: water.py EDGE_NM SECONDS [STEPS]. 6.2 nm has 23,568 atoms."""

import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import openmm as mm
import together
from openmm import app
from openmm import unit as u

edge, seconds = float(sys.argv[1]), float(sys.argv[2])
cache = Path(tempfile.gettempdir(), f"water-{edge}.pickle")
if not cache.exists():
    field, box = app.ForceField("tip3p.xml"), app.Modeller(app.Topology(), [])
    box.addSolvent(field, boxSize=mm.Vec3(edge, edge, edge) * u.nanometer)
    system = field.createSystem(
        box.topology,
        nonbondedMethod=app.PME,
        nonbondedCutoff=0.9 * u.nanometer,
        constraints=app.HBonds,
    )
    first = mm.Context(system, mm.VerletIntegrator(0.001), mm.Platform.getPlatformByName("CUDA"))
    first.setPositions(box.positions)
    mm.LocalEnergyMinimizer.minimize(first, 100, 200)
    positions = first.getState(getPositions=True).getPositions(asNumpy=True)
    cache.write_bytes(pickle.dumps((system, positions)))
    del first
system, positions = pickle.loads(cache.read_bytes())
integrator = mm.LangevinMiddleIntegrator(300, 1, 0.002)
context = mm.Context(
    system, integrator, mm.Platform.getPlatformByName("CUDA"), {"Precision": "single"}
)
context.setPositions(positions)
integrator.step(200)
context.getState(getEnergy=True)
together.wait()
start, steps = time.time(), 0
most_steps = int(sys.argv[3]) if sys.argv[3:] else float("inf")
while time.time() - start < seconds and steps < most_steps:
    integrator.step(200)
    steps += 200
context.getState(getEnergy=True)
os.write(
    1,
    b"%d atoms: %.1f ns/day\n"
    % (system.getNumParticles(), steps * 2e-6 * 86400 / (time.time() - start)),
)
