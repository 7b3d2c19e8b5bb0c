import threading
from contextlib import closing

import numpy as np
import pytest
from polling import wait_until
from random_models import build_random_model, perturb_weights

from pipeline import UserError
from pipeline.common.cache import Cache
from pipeline.data.dataset import load_dataset
from pipeline.data.image_loader import PLAIN_VIEW, ImageLoader
from pipeline.graph import hardware
from pipeline.graph.architecture import get_boundary_layers, get_embedding_layers, parse_architecture
from pipeline.inference.engine import InferenceEngine
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.inference.quantization import should_use_int8
from pipeline.models import layer_names
from pipeline.models.keras.network import serialize_architecture


@pytest.fixture(scope="module")
def small_model(data_directory):
    """The config, architecture JSON, weights and samples of a small model."""
    config, model = build_random_model("small_resnet", 12)
    with closing(Cache(1)) as cache:
        return (
            config,
            serialize_architecture(model),
            perturb_weights(model),
            load_dataset(data_directory, config, cache).samples,
        )


@pytest.fixture
def create_extractor(small_model, data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path))
    config, architecture, weights, _ = small_model

    def create(int8=False, boundaries=None, cache_gb=1, root=data_directory, weights=weights):
        cache = Cache(cache_gb)
        return FeatureExtractor(architecture, weights, ImageLoader(root, config, cache), cache, boundaries, int8=int8)

    return create


@pytest.mark.parametrize("int8", [False, True])
def test_cache_miss_equals_cache_hit_in_any_batch(int8, small_model, create_extractor, tmp_path):
    _, architecture, weights, samples = small_model
    specs = parse_architecture(architecture, weights)
    boundaries = [get_boundary_layers(specs, 14), get_embedding_layers(specs)]
    assert len(boundaries[0]) > 1
    uncached = create_extractor(int8, boundaries, cache_gb=0)
    unbatched = np.concatenate([uncached.compute_features([sample]) for sample in samples])
    assert len(np.unique(unbatched, axis=0)) == len(samples)
    order = np.random.default_rng(0).permutation(len(samples))
    create_extractor(int8, boundaries[:1]).compute_features(samples[::2])
    assert (
        create_extractor(int8, boundaries).compute_features([samples[index] for index in order]).tobytes()
        == unbatched[order].tobytes()
    )
    assert (
        create_extractor(int8, boundaries, root=tmp_path / "no images").compute_features(samples).tobytes()
        == unbatched.tobytes()
    )


def test_prediction_shares_features_with_training_for_any_head(small_model, create_extractor, data_directory, tmp_path):
    config, architecture, weights, samples = small_model
    stored = create_extractor().compute_features(samples)
    engine = InferenceEngine(architecture, weights)
    pixels = np.array(
        [ImageLoader(data_directory, config, Cache(0)).load_view(sample, PLAIN_VIEW) for sample in samples]
    )
    assert engine.embed(pixels).tobytes() == stored.tobytes()
    assert (
        engine.embed(pixels[:, :, ::-1]).tobytes()
        == create_extractor().compute_features(samples, mirrored=True).tobytes()
    )
    new_head, new_stem = (weights | {name: [w + 1 for w in weights[name]]} for name in (layer_names.LOGITS, "conv1"))
    assert (
        create_extractor(weights=new_head, root=tmp_path / "no images").compute_features(samples).tobytes()
        == stored.tobytes()
    )
    assert not np.allclose(create_extractor(weights=new_stem).compute_features(samples), stored)


def test_store_rows_caches_only_bit_identical_rows(small_model, create_extractor, tmp_path):
    samples = small_model[3]
    without_images = create_extractor(root=tmp_path / "no images")
    rows = create_extractor(cache_gb=0).compute_features(samples)
    create_extractor().store_rows(samples, rows * 1.001)
    with pytest.raises(UserError, match="Cannot read"):
        without_images.compute_features(samples)
    create_extractor().store_rows(samples, rows)
    assert without_images.compute_features(samples).tobytes() == rows.tobytes()


@pytest.mark.parametrize(
    ("setting", "feature", "image_count", "expected"),
    [
        ("auto", "avx2", 10**6, False),
        ("auto", "avxvnni", 10**6, True),
        ("auto", "asimddp", 10**6, True),
        ("auto", "avx512vnni", 10, False),
        (True, "avx2", 10, True),
        (False, "avxvnni", 10**6, False),
    ],
)
def test_int8_selection_depends_on_setting_cpu_and_image_count(
    setting, feature, image_count, expected, small_model, create_extractor, monkeypatch
):
    monkeypatch.setattr(hardware, "get_cpu_features", lambda: {feature})
    monkeypatch.setattr(hardware, "list_gpus", list)
    assert should_use_int8(setting, create_extractor, small_model[3], image_count) == expected


def test_prefetched_rows_are_cached_past_an_unreadable_image(small_model, create_extractor, tmp_path):
    *_, samples = small_model
    missing_sample = samples[0]._replace(path="missing.png", digest="0" * 32)
    cache_reader = create_extractor(root=tmp_path / "no images")

    def are_rows_cached():
        try:
            cache_reader.compute_features(samples)
        except UserError:
            return False
        return True

    with create_extractor().prefetch_rows([missing_sample, *samples * 100]):
        wait_until(are_rows_cached, timeout=60)
    features = cache_reader.compute_features(samples)
    np.testing.assert_array_equal(features, create_extractor(cache_gb=0).compute_features(samples))


def test_prefetching_stops_when_its_block_raises(small_model, create_extractor):
    *_, samples = small_model
    extractor = create_extractor()
    extractor.compute_features(samples)
    remaining_samples = iter(samples * 100_000)
    with pytest.raises(KeyboardInterrupt), extractor.prefetch_rows(remaining_samples):
        raise KeyboardInterrupt
    assert "prefetch" not in [thread.name for thread in threading.enumerate()]
    assert next(remaining_samples, None)
