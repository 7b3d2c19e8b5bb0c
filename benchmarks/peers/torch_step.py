"""Images a second when every layer trains in PyTorch, channels-last, on batches that are already in memory."""

import argparse
import json
import time

import timm
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("size", type=int)
parser.add_argument("batch", type=int)
parser.add_argument("--bfloat16", action="store_true")
args = parser.parse_args()

model = timm.create_model(args.model, num_classes=10).to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
images = torch.randn(args.batch, 3, args.size, args.size).to(memory_format=torch.channels_last)
labels = torch.randint(10, (args.batch,))
times = []
for _ in range(8):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=args.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    times.append(time.perf_counter())
print(json.dumps({"images_per_second": args.batch * (len(times) - 2) / (times[-1] - times[1])}))
