"""Feature extraction with the frozen layers. Each image's features are computed once and cached."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np

from pipeline.common.cache import Bucket, Cache
from pipeline.common.errors import UserError
from pipeline.common.logging import track_progress
from pipeline.common.parallel import CPU_COUNT, map_parallel, split_into_batches
from pipeline.data.image_loader import PLAIN_VIEW, ImageLoader, get_view_key
from pipeline.data.manifest import Sample
from pipeline.graph import hardware
from pipeline.graph.architecture import get_embedding_layers, get_output_shapes, parse_architecture
from pipeline.graph.ir import DEFAULT_OUTPUT
from pipeline.graph.lowering import lower_layers
from pipeline.graph.runner import MAX_BATCH_SIZE, GraphRunner
from pipeline.models.hdf5 import Weights

SampleView = tuple[Sample, int]
"""A sample and the index of a view of it."""
_DECODE_BATCH_SIZE = 16
_CHUNK_BATCHES_PER_CORE = 32  # cores idle at the end of each chunk


def get_row_dtype(shapes: Sequence[tuple[int, ...]]) -> np.dtype:
    """Return the dtype of the rows at a boundary whose tensors have `shapes`, without the batch axis."""
    return np.dtype(np.float16 if any(len(shape) > 1 for shape in shapes) else np.float32)


def _cast_saturating(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return rows.clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)


class FeatureExtractor:
    """Computes and caches rows: an image's outputs at a boundary (a list of layer names), flattened and concatenated.

    Rows are cached at each of `boundaries`, and those of the last are returned. By default the only boundary is the
    embedding, and with none the rows are pixels. Vectors are float32. Feature maps are always rounded to float16, so a
    row is the same whether it was cached or computed. `int8` applies up to the first boundary. `cache_views` caches the
    rows of augmented views too, and `cache_pixels` the decoded images that they are generated from.
    `dtype` overrides the type of the rows.
    """

    def __init__(
        self,
        architecture: str,
        weights: Weights,
        image_loader: ImageLoader,
        cache: Cache,
        boundaries: Sequence[list[str]] | None = None,
        *,
        int8: bool = False,
        precision: str = "float32",
        xla: bool = False,
        gpu: bool | None = None,
        max_gpu_batch_size: int = MAX_BATCH_SIZE,
        cache_views: bool = True,
        cache_pixels: bool = False,
        dtype: np.dtype | None = None,
    ) -> None:
        layers = parse_architecture(architecture, weights)
        if boundaries is None:
            boundaries = [get_embedding_layers(layers)]
        if gpu is None:
            gpu = hardware.has_gpu()
        self._segments: list[GraphRunner] = []
        for index, (inputs, outputs) in enumerate(itertools.pairwise([[layers[0].name], *boundaries])):
            graph = lower_layers(layers, inputs, {DEFAULT_OUTPUT: outputs})
            runner = GraphRunner(
                graph,
                int8=int8 and index == 0,
                precision=precision,
                xla=xla,
                gpu=gpu,
                max_gpu_batch_size=max_gpu_batch_size,
            )
            self._segments.append(runner)
        shapes = get_output_shapes(layers)
        self._widths = [segment.graph.outputs[DEFAULT_OUTPUT].size for segment in self._segments]
        self._dtypes = [dtype or get_row_dtype([shapes.get(name, ()) for name in boundary]) for boundary in boundaries]
        self.width = self._widths[-1] if boundaries else int(np.prod(shapes[layers[0].name]))
        self.dtype = self._dtypes[-1] if boundaries else np.dtype(np.uint8)
        self._image_loader = image_loader
        self._cache = cache
        self._cache_views = cache_views
        self._cache_pixels = cache_pixels
        self._buckets: dict[tuple[int, bool, bool], Bucket] = {}

    @property
    def has_layers(self) -> bool:
        return bool(self._segments)

    @property
    def mac_count(self) -> int:
        """The multiply-accumulate operations for one image."""
        return sum(segment.graph.mac_count for segment in self._segments)

    @property
    def cached_row_bytes(self) -> int:
        """The bytes cached for one view of one image, over all boundaries."""
        return sum(width * dtype.itemsize for width, dtype in zip(self._widths, self._dtypes))

    def compute_features(
        self, samples: Sequence[Sample], view: int = PLAIN_VIEW, title: str | None = None, mirrored: bool = False
    ) -> np.ndarray:
        """Return float32 (images, width). With a `title`, progress is logged."""
        features = np.empty((len(samples), self.width), np.float32)
        batch_sizes = [segment.batch_size for segment in self._segments] or [1]
        chunk_size = max(*batch_sizes, _CHUNK_BATCHES_PER_CORE * CPU_COUNT * batch_sizes[0])
        with track_progress(title, len(samples)) if title else nullcontext(lambda count: None) as advance:
            for start in range(0, len(samples), chunk_size):
                items = [(sample, view) for sample in samples[start : start + chunk_size]]
                features[start : start + chunk_size] = self.compute_rows(items, mirrored)
                advance(len(items))
        return features

    def compute_rows(self, items: Sequence[SampleView], mirrored: bool = False) -> np.ndarray:
        """Return (len(items), width) of `dtype`. The views must be all plain or all augmented."""
        if self._segments:
            return np.stack(self._get_segment_rows(len(self._segments) - 1, items, mirrored))
        return np.stack([pixels.ravel() for pixels in self._decode_in_parallel(items, mirrored)])

    @contextmanager
    def prefetch_rows(self, samples: Iterable[Sample]) -> Iterator[None]:
        """Cache plain-view rows in the background, until the block ends. A later read reports an unreadable image."""
        should_stop = threading.Event()

        def compute_until_stopped() -> None:
            for batch in split_into_batches(samples, CPU_COUNT * self._segments[0].batch_size):
                if should_stop.is_set():
                    return
                with suppress(UserError):
                    self.compute_rows([(sample, PLAIN_VIEW) for sample in batch])

        thread = threading.Thread(target=compute_until_stopped, name="prefetch")
        thread.start()
        try:
            yield
        finally:
            should_stop.set()
            thread.join()

    def store_rows(self, samples: Sequence[Sample], rows: np.ndarray) -> None:
        """Cache plain-view `rows` that a larger graph computed, if the first is bit-identical when computed here."""
        rows = _cast_saturating(rows, self.dtype)
        bucket = self._get_bucket(len(self._segments) - 1, augmented=False, mirrored=False)
        if bucket and samples and self.compute_rows([(samples[0], PLAIN_VIEW)]).tobytes() == rows[0].tobytes():
            for sample, row in zip(samples, rows, strict=True):
                bucket.put(get_view_key(sample, PLAIN_VIEW), row.tobytes())

    def _decode_in_parallel(self, items: Sequence[SampleView], mirrored: bool) -> Iterator[np.ndarray]:
        batches = split_into_batches(items, min(_DECODE_BATCH_SIZE, math.ceil(len(items) / CPU_COUNT)))
        for images in map_parallel(lambda batch: self._load_views(batch, mirrored), batches):
            yield from images

    def _load_views(self, items: Sequence[SampleView], mirrored: bool) -> list[np.ndarray]:
        images = []
        for sample, view in items:
            should_cache = not self._segments or (self._cache_pixels and view != PLAIN_VIEW)
            pixels = self._image_loader.load_view(sample, view, cache_pixels=should_cache)
            images.append(pixels[:, ::-1] if mirrored else pixels)
        return images

    def _get_bucket(self, segment_index: int, augmented: bool, mirrored: bool) -> Bucket | None:
        if augmented and not self._cache_views:
            return None
        key = segment_index, augmented, mirrored
        if key not in self._buckets:
            segments = self._segments[: segment_index + 1]
            segment_keys = [(segment.cache_key, dtype.name) for segment, dtype in zip(segments, self._dtypes)]
            image_key = self._image_loader.get_cache_key(augmented)
            self._buckets[key] = self._cache.get_bucket("features", image_key, mirrored, segment_keys)
        return self._buckets[key]

    def _get_segment_rows(self, segment_index: int, items: Sequence[SampleView], mirrored: bool) -> list[np.ndarray]:
        """Return a segment's output rows. Those missing from the cache are computed and cached."""
        _, first_view = items[0]
        bucket = self._get_bucket(segment_index, first_view != PLAIN_VIEW, mirrored)
        dtype = self._dtypes[segment_index]
        keys = [get_view_key(*item) for item in items]
        rows = {key: np.frombuffer(data, dtype) for key in keys if bucket and (data := bucket.get(key)) is not None}
        if missing := {key: item for key, item in zip(keys, items) if key not in rows}:
            batches = self._run_segment(segment_index, list(missing.values()), mirrored)
            new_rows = itertools.chain.from_iterable(_cast_saturating(batch, dtype) for batch in batches)
            for key, row in zip(missing, new_rows, strict=True):
                rows[key] = row
                if bucket:
                    bucket.put(key, row.tobytes())
        return [rows[key] for key in keys]

    def _run_segment(self, segment_index: int, items: list[SampleView], mirrored: bool) -> Iterator[np.ndarray]:
        """Return an iterator over batches of a segment's float32 output rows."""
        segment = self._segments[segment_index]
        if segment_index > 0:
            input_rows = self._get_segment_rows(segment_index - 1, items, mirrored)
            return map_parallel(segment.compute_output, split_into_batches(input_rows, segment.batch_size))
        if segment.on_gpu:  # all cores decode ahead of the GPU
            images = self._decode_in_parallel(items, mirrored)
            return map(segment.compute_output, split_into_batches(images, segment.batch_size))
        batches = split_into_batches(items, segment.batch_size)
        return map_parallel(lambda batch: segment.compute_output(self._load_views(batch, mirrored)), batches)
