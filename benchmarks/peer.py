"""The peers, which do hopmix's work on its weights as their own manuals would have it done.

python -m benchmarks.peer plain|tuned|rq MODEL PORT WORKERS BATCH DEVICE
"""

import base64
import io
import json
import os
import sys
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import litserve
import numpy as np
import redis
import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from PIL import Image
from rq import Queue, SimpleWorker
from torch import nn

from hopmix.app.settings import Settings, usable_cores
from hopmix.app.tasks.options import PredictionOptions
from hopmix.app.tasks.zero_pair import PredictionRequest
from hopmix.models import folders, weights
from hopmix.models.files.photos import with_short_side
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.mixmatch.networks import translate
from hopmix.models.mixmatch.signals import to_answer
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.worker.protocol import RawFrame

HOPS = 4


def decoded(request, size):
    image = Image.open(io.BytesIO(base64.b64decode(request["image"]))).convert("RGB")
    return torch.from_numpy(np.array(image.resize(with_short_side(image.size, size))))


def png(image):
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def with_group_norms(module):
    """The same function, which keeps channels-last where InstanceNorm2d does not."""
    for name, child in module.named_children():
        if isinstance(child, nn.InstanceNorm2d):
            norm = nn.GroupNorm(child.num_features, child.num_features)
            norm.weight, norm.bias = child.weight, child.bias
            setattr(module, name, norm)
        with_group_norms(child)
    return module


def chain(hop, pixels, device, tuned):
    """Each line of the stream, for each image of a batch."""
    images = from_bytes(pixels.to(device))
    images = images if tuned else images.contiguous()
    yield [{"event": "start"}] * len(images)
    for number in range(1, HOPS + 1):
        with torch.inference_mode(), torch.autocast(images.device.type, torch.bfloat16, tuned):
            images, readings = hop(images)
            images = images.to(torch.float32, copy=images.is_cuda)  # a graph reuses its output
        yield [
            {"hop": number, "hybridness": reading, "image": png(Image.fromarray(frame))}
            for frame, reading in zip(
                to_bytes(images).cpu().numpy(), readings.tolist(), strict=True
            )
        ]
    yield [{"event": "done"}] * len(images)


class Hops(litserve.LitAPI):
    def setup(self, device):
        torch.set_num_threads(self.threads)
        model = weights.load(self.path)
        self.hop, self.size = Hop(model, 1).to(device), model.card.size
        if self.tuned:
            torch._inductor.config.freezing = True
            hop = with_group_norms(self.hop).to(memory_format=torch.channels_last)
            self.hop = torch.compile(hop, mode=None if device == "cpu" else "reduce-overhead")
        for count in {1, self.max_batch_size}:
            list(
                chain(
                    self.hop, torch.zeros(count, self.size, self.size, 3).byte(), device, self.tuned
                )
            )

    def decode_request(self, request):
        return decoded(request, self.size)

    def predict(self, pixels):
        batched = self.max_batch_size > 1
        for lines in chain(self.hop, pixels if batched else pixels[None], self.device, self.tuned):
            yield lines if batched else lines[0]

    def encode_response(self, lines):
        yield from lines


class Prediction(litserve.LitAPI):
    """With hopmix's own reading and upsampling, for which there is no stock counterpart."""

    def setup(self, device):
        torch.set_num_threads(self.threads)
        self.model = weights.load(self.path).to(device)

    def predict(self, request):
        card, options = self.model.card, PredictionOptions(fov=request["fov"])
        asked = PredictionRequest.check(card, "depth", "seg", options, Settings())
        prepared = asked.prepare({"image": io.BytesIO(base64.b64decode(request["image"]))})
        sent = prepared.inputs["image"][None], [prepared.spec.task.tangents]
        maps, tangents = (torch.tensor(each, device=self.device) for each in sent)
        with torch.inference_mode():
            signal = translate(self.model, "depth", "seg", maps, tangents)
        frame = RawFrame(1, to_answer(signal, prepared.spec.target)[0].cpu().numpy())
        values = prepared.answer(frame).values
        return {"image": png(prepared.spec.target.to_image(values))}


def serve_with_litserve(kind, path, port, workers, batch, device):
    if folders.read_card(path).kind == "ganhopper":
        api = Hops(stream=True, max_batch_size=batch, batch_timeout=0.002 * (batch > 1))
    else:
        api = Prediction()
    api.path, api.tuned, api.threads = path, kind == "tuned", max(1, usable_cores() // workers)
    server = litserve.LitServer(
        api,
        accelerator=device,
        devices=1,
        workers_per_device=workers,
        timeout=False,
        fast_queue=True,
    )
    server.run("127.0.0.1", port, generate_client_file=False, log_level="warning")


@cache
def resident(path, device):
    model = weights.load(Path(path))
    return Hop(model, 1).to(device), model.card.size, redis.from_url(os.environ["REDIS_URL"])


def rq_job(path, device, request, key):
    hop, size, connection = resident(path, device)
    for (line,) in chain(hop, decoded(request, size)[None], device, False):
        connection.rpush(key, json.dumps(line) + "\n")


def rq_worker(threads):
    """SimpleWorker, since RQ's default would fork, and so load the model again for each job."""
    torch.set_num_threads(threads)
    SimpleWorker(["default"], connection=redis.from_url(os.environ["REDIS_URL"])).work(
        logging_level="WARNING"
    )


def serve_with_rq(path, port, workers, device):
    app, url, name = FastAPI(), os.environ["REDIS_URL"], "benchmarks.peer.rq_job"
    queue, frames = (
        Queue(connection=redis.from_url(url)),
        redis.asyncio.from_url(url, socket_timeout=60, max_connections=1 << 16),
    )

    @app.post("/predict")
    async def predict(request: dict):
        async def lines():
            for _ in range(HOPS + 2):
                yield (await frames.blpop(key))[1]

        queue.enqueue(name, str(path), device, request, key := os.urandom(8).hex(), result_ttl=0)
        return StreamingResponse(lines())

    for _ in range(workers):
        threads = max(1, usable_cores() // workers)
        get_context("spawn").Process(target=rq_worker, args=[threads], daemon=True).start()
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    kind, path, *numbers, device = sys.argv[1:]
    port, workers, batch = map(int, numbers)
    if kind == "rq":
        serve_with_rq(Path(path), port, workers, device)
    else:
        serve_with_litserve(kind, Path(path), port, workers, batch, device)
