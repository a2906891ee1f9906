"""PyTorch training for SECONDS: train.py healthy|starved|small|checkpoint|hang SECONDS"""

import os
import sys
import time

import together
import torch

kind, seconds = sys.argv[1], float(sys.argv[2])
width, batch = (64, 8) if kind == "small" else (1024, 32)
layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4).cuda().bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(
    batch, 64 if kind == "small" else 512, width, device="cuda", dtype=torch.bfloat16
)


def step():
    optimizer.zero_grad()
    model(data).float().square().mean().backward()
    optimizer.step()


step()
torch.cuda.synchronize()
together.wait()
start, steps = time.time(), 0


def load_batch():  # a loader that decodes in the training process
    until = time.time() + 0.07
    while time.time() < until:
        sum(range(1000))


while time.time() - start < seconds:
    if kind == "starved":
        load_batch()
    if kind == "checkpoint" and steps % 150 == 149:
        time.sleep(4)
    if kind == "hang" and time.time() - start > 5:
        torch.cuda._sleep(int(2e9 * (seconds - 5)))
    step()
    steps += 1
    if kind != "small":
        torch.cuda.synchronize()
torch.cuda.synchronize()
os.write(1, b"%s: %.1f steps/s\n" % (kind.encode(), steps / (time.time() - start)))
