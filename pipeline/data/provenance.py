"""The append-only record of the images that a model's weights have seen.

An image is identified by its file's digest. A resized or recompressed copy is found by a sketch of its thumbnail and
confirmed by a fingerprint of its detail. Neither holds any pixels.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.data.duplicates import measure_detail_differences
from pipeline.data.fingerprint import FINGERPRINT_DTYPE, parse_fingerprints
from pipeline.data.manifest import SPLIT_NAMES, Sample
from pipeline.data.scan import ImageMetadata
from pipeline.data.sketches import SKETCH_WIDTH as SKETCH_WIDTH
from pipeline.data.sketches import compute_sketches, find_similar_pairs, stack_thumbnails

_DIGEST_BYTES = 16
_TRAIN = SPLIT_NAMES.index("train")
_VAL = SPLIT_NAMES.index("val")
_UNSEEN = len(SPLIT_NAMES)
_FORMAT_2_MARGINS = (0, 0.012, 0.024)
"""The thumbnails of format 2 included a partial pixel at two edges, of up to 1/32 of a side."""


def _index_digests(digests: Sequence[str]) -> dict[str, int]:
    return {digest: index for index, digest in enumerate(digests)}


@dataclass(frozen=True, eq=False)
class SplitProvenance:
    digests: list[str] = field(default_factory=list)
    roles: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    """uint8 indices into SPLIT_NAMES. A lower index means more influence on the weights."""
    sketches: np.ndarray = field(default_factory=lambda: np.zeros((0, SKETCH_WIDTH), np.float16))
    """A row is zero where only the digest is known."""
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, FINGERPRINT_DTYPE))
    """A record is zero for an image that was recorded in format 1 or 2. Omitted records are zero."""

    def __post_init__(self) -> None:
        if len(self.fingerprints) < len(self.digests):
            missing = np.zeros(len(self.digests) - len(self.fingerprints), FINGERPRINT_DTYPE)
            object.__setattr__(self, "fingerprints", np.concatenate([self.fingerprints, missing]))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> SplitProvenance:
        """Return the record that `to_arrays` gave. Format 2 has no `fingerprints`."""
        digests = [digest.tobytes().hex() for digest in arrays["digests"]]
        fingerprints = parse_fingerprints([arrays["fingerprints"].tobytes()] if "fingerprints" in arrays else [])
        return cls(digests, arrays["roles"], arrays["sketches"], fingerprints)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a model file stores, by member name."""
        return {
            "digests": np.frombuffer(bytes.fromhex("".join(self.digests)), np.uint8).reshape(-1, _DIGEST_BYTES),
            "roles": self.roles,
            "sketches": self.sketches,
            "fingerprints": self.fingerprints.view(np.uint8).reshape(-1, FINGERPRINT_DTYPE.itemsize),
        }

    def add_images(self, images: Sequence[ImageMetadata], splits: Sequence[str]) -> SplitProvenance:
        """Return a record that includes `images`. An image seen in several splits keeps the lowest role index."""
        digests = list(dict.fromkeys([*self.digests, *(image.digest for image in images)]))
        index_by_digest = _index_digests(digests)
        indices = [index_by_digest[image.digest] for image in images]
        added_count = len(digests) - len(self.digests)
        roles = np.pad(self.roles, (0, added_count), constant_values=_UNSEEN)
        np.minimum.at(roles, indices, np.array([SPLIT_NAMES.index(split) for split in splits], np.uint8))
        sketches = np.pad(self.sketches, ((0, added_count), (0, 0)))
        sketches[indices] = compute_sketches(stack_thumbnails(images))
        fingerprints = np.concatenate([self.fingerprints, np.zeros(added_count, FINGERPRINT_DTYPE)])
        fingerprints[indices] = parse_fingerprints([image.fingerprint for image in images])
        return SplitProvenance(digests, roles, sketches, fingerprints)

    @property
    def unsketched_digests(self) -> set[str]:
        nonzero_counts = np.count_nonzero(self.sketches, 1)
        return {digest for digest, nonzero_count in zip(self.digests, nonzero_counts) if not nonzero_count}

    def add_sketches(self, images: Sequence[ImageMetadata]) -> SplitProvenance:
        """Return a record with sketches and fingerprints for those of `images` that it knew without a fingerprint."""
        incomplete_digests = set(itertools.compress(self.digests, self.fingerprints["tolerance"] == 0))
        incomplete_images = [image for image in images if image.digest in incomplete_digests]
        return self.add_images(incomplete_images, ["test"] * len(incomplete_images))  # "test" changes no role

    def restrict_to(self, samples: Sequence[Sample]) -> SplitProvenance:
        """Return a record of only `samples`, which must be in this one, with the splits that `samples` have."""
        index_by_digest = _index_digests(self.digests)
        role_by_digest = {
            sample.digest: SPLIT_NAMES.index(sample.split)
            for sample in sorted(samples, key=lambda sample: -SPLIT_NAMES.index(sample.split))  # the lowest wins
        }
        indices = [index_by_digest[digest] for digest in role_by_digest]
        roles = np.array(list(role_by_digest.values()), np.uint8)
        return SplitProvenance(list(role_by_digest), roles, self.sketches[indices], self.fingerprints[indices])

    def merge_val_into_train(self) -> SplitProvenance:
        """Return the record of a head that was also fitted on the validation images."""
        return replace(self, roles=np.where(self.roles == _VAL, np.uint8(_TRAIN), self.roles))

    def find_splits(self, images: Sequence[ImageMetadata], link_near_duplicates: bool = True) -> list[str]:
        """Return the split in which each image was seen, or "". Of several, the first in SPLIT_NAMES is returned.

        Without `link_near_duplicates`, a known digest matches only itself, and any other image its nearest copy.
        """
        if not self.digests:
            return [""] * len(images)
        role_by_digest = dict(zip(self.digests, self.roles.tolist()))
        roles = np.array([role_by_digest.get(image.digest, _UNSEEN) for image in images], np.uint8)
        is_known = roles != _UNSEEN
        query_indices = np.flatnonzero(roles != _TRAIN if link_near_duplicates else ~is_known)
        pairs, differences = self._find_candidates([images[index] for index in query_indices.tolist()])
        image_indices = query_indices[pairs[:, 0]]
        # A known file was split together with its near duplicates, so only a much closer match may change its role.
        matches = np.flatnonzero(differences < np.where(is_known[image_indices], 0.5, 1))
        if not link_near_duplicates:
            matches = matches[np.argsort(differences[matches], kind="stable")]
            matches = matches[np.unique(image_indices[matches], return_index=True)[1]]
        np.minimum.at(roles, image_indices[matches], self.roles[pairs[matches, 1]])
        return [(*SPLIT_NAMES, "")[role] for role in roles]

    def _find_candidates(self, images: Sequence[ImageMetadata]) -> tuple[np.ndarray, np.ndarray]:
        """Return (image index, record index) pairs, and the difference of each. A copy is below 1."""
        thumbnails = stack_thumbnails(images)
        has_fingerprint = self.fingerprints["tolerance"] > 0
        pairs, _ = self._find_similar_records(compute_sketches(thumbnails), has_fingerprint)
        fingerprints = parse_fingerprints([image.fingerprint for image in images])
        results = [(pairs, measure_detail_differences(pairs, fingerprints, self.fingerprints))]
        has_only_sketch = ~has_fingerprint & self.sketches.any(1)
        if has_only_sketch.any():  # nothing can confirm a match, so every similar image counts as seen
            for margins in itertools.product(_FORMAT_2_MARGINS, _FORMAT_2_MARGINS):
                results.append(self._find_similar_records(compute_sketches(thumbnails, margins), has_only_sketch))
        all_pairs, all_differences = zip(*results)
        return np.concatenate(all_pairs), np.concatenate(all_differences)

    def _find_similar_records(self, sketches: np.ndarray, is_included: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        record_indices = np.flatnonzero(is_included)
        pairs, distances = find_similar_pairs(sketches, self.sketches[record_indices])
        return np.column_stack([pairs[:, 0], record_indices[pairs[:, 1]]]), distances
