"""The text of the records that only the command line prints."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.services.cache import CacheClearResult, CacheUsage
    from pipeline.services.sanity import SanityResult


def format_sanity_result(result: SanityResult) -> str:
    loss_advice = "Good."
    if not result.is_initial_loss_plausible:
        loss_advice = "The difference is too large: check model.normalization and the weights."
    overfit_advice = "Good."
    if not result.is_overfitted:
        overfit_advice = "The model cannot separate them: view them with `stagefit inspect DATA --out DIR`."
    return (
        f"First loss: {result.initial_loss:.3f}, against {result.expected_loss:.3f} for an untrained head. "
        f"{loss_advice}\n"
        f"Overfitting {result.image_count} training images: {result.final_accuracy:.0%} correct after "
        f"{result.step_count} steps, loss {result.final_loss:.3f}. {overfit_advice}\n"
        f"Verdict: {'passed' if result.passed else 'failed'}."
    )


def format_cache_usage(usage: CacheUsage) -> str:
    from pipeline.common.cache import CACHE_ENTRY_KINDS

    lines = [f"The cache in {usage.directory} holds {_format_size(sum(usage.size_bytes_by_kind.values()))}."]
    for kind, size_bytes in usage.size_bytes_by_kind.items():
        lines.append(f"{_format_size(size_bytes):>12}  {CACHE_ENTRY_KINDS[kind]}")
    if usage.size_bytes_by_kind:
        lines.append("All of it can be computed again. To empty it: stagefit cache --clear")
    return "\n".join(lines)


def format_cache_clear_result(result: CacheClearResult) -> str:
    text = f"Freed {_format_size(result.freed_bytes)} in {result.directory}."
    if result.retained_bytes:
        text += f" {_format_size(result.retained_bytes)} stays, because it is in use or cannot be deleted."
    return text


def _format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
