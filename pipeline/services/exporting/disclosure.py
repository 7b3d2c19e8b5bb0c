"""What an export may reveal about the run's data."""

from collections import Counter

from pipeline.common.errors import Argument, UserError, format_command
from pipeline.config import ConfigScope, ResolvedConfig, filter_keys_by_scope, nest_settings
from pipeline.data.provenance import SplitProvenance
from pipeline.inference.predictor import Predictor
from pipeline.models import layer_names
from pipeline.models.artifact import ModelArtifact, ModelMetadata
from pipeline.runs.directory import RunDirectory
from pipeline.training.kernel_centers import has_single_image_centers

# The settings of other scopes hold the user's text: notes, paths, column names and patterns.
_PUBLIC_SCOPES = ConfigScope.MODEL | ConfigScope.TRAINING | ConfigScope.STAGE


def redact_artifact(artifact: ModelArtifact) -> ModelArtifact:
    """Return a copy with only what is needed to rebuild the network: no path, note or record of images."""
    metadata = artifact.metadata
    values = metadata.config.flatten()
    public_values = {key: values[key] for key in ["task", *filter_keys_by_scope(values, _PUBLIC_SCOPES)]}
    if metadata.config.model.weights.lower() not in ("pretrained", "random"):  # any other value is a path
        public_values["model.weights"] = "pretrained"
    config = ResolvedConfig.model_validate(nest_settings(public_values))
    # `score` holds the outputs for single validation images.
    public_metadata = ModelMetadata(config=config, task=metadata.task, score=None, tuned=metadata.tuned)
    return ModelArtifact(public_metadata, artifact.architecture, artifact.weights, SplitProvenance())


def check_disclosures(predictor: Predictor, format_name: str, with_provenance: bool, familiar: bool) -> list[str]:
    """Return a sentence for each record of single images that the export will hold.

    Raise `UserError` if one is avoidable and `with_provenance` is not set.
    """
    disclosures = []
    if has_single_image_centers(predictor.weights):
        if not with_provenance:
            run_path = predictor.path.parent
            command = format_command("train", "--from", run_path, "--run", f"{run_path.resolve()}_refit", "--redo", "1")
            raise UserError(
                t"{predictor.path} has a kernel head from stagefit 0.3, whose rows are the features of single training "
                t"images. An export would show its recipient whether a photo was trained on.\n"
                t"Fit the head again, and export the new run: {command}\n"
                t"Or pass {Argument('with_provenance')} to export it unchanged."
            )
        disclosures.append("Its kernel head holds the features of single training images.")
    if familiar and (reason := _find_single_image_stratum(predictor)):
        if not with_provenance:
            raise UserError(
                t"{Argument('familiar')} exports the mean features of each class, but {reason}. "
                t"Omit it, or pass {Argument('with_provenance')} to accept that a mean may be one image's features."
            )
        disclosures.append(f"Its output 'familiar' may hold the features of a single image: {reason}.")
    if layer_names.PATCH_BANK in predictor.weights:
        disclosures.append(
            "Its memory bank holds the features of patches of the normal training images, as every anomaly model's "
            "does. Whoever has a photo can test whether it was trained on."
        )
    if with_provenance and format_name == "keras":
        disclosures.append(
            "It holds the run's settings, with their paths and notes, and a record that recognises each of its images."
        )
    return disclosures


def _find_single_image_stratum(predictor: Predictor) -> str | None:
    """Return why a center in the out-of-distribution statistics may be a single image, or None if none is."""
    run_directory = RunDirectory(predictor.path.parent)
    if not run_directory.last_path.exists():
        return f"{predictor.path} is not in a run directory, so the class sizes are unknown"
    samples = run_directory.read_trained_checkpoint().samples
    counts = Counter(predictor.task.get_strata([sample.label for sample in samples if sample.split == "train"]))
    stratum = min(counts, key=counts.__getitem__)
    return f"the mean of {stratum!r} is over one training image" if counts[stratum] == 1 else None
