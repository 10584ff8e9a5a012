"""What a run leaves when its training ends: the export, the scores and the report."""

from typing import Any

from ssltk import console, files, runs
from ssltk.evaluation.handover import Handover
from ssltk.training import provenance, samples, summary
from ssltk.training.run import Run


def finish(run: Run) -> dict[str, Any]:
    """On the main process. results.json comes last, and marks the run as finished."""
    folder, training_seconds = run.folder, run.seconds()
    try:
        encoder = samples.finished_encoder(run.objective, run.scorer.training_source, run.bands, run.skipped)
        run.export(encoder, folder.encoder)
        views = samples.augmented(run.trainer, run.sample, run.batch_size)
        results, pictures = Handover(run.scorer, run.recipe, folder, encoder.pretrained).score(views)
        metrics = runs.read_metrics(folder.metrics)
        results["run"] = summary.facts(run, metrics, training_seconds)
        results["verdict"]["notes"] += summary.reviews(run, metrics, results)
        results = runs.shareable(results)
        if run.recipe.evaluation.report:
            from ssltk.report.page import write_report  # Matplotlib and scikit-learn are slow to import.

            examples, scatters = samples.illustrations(run.trainer, run.sample)
            write_report(folder, results, pictures, metrics, examples, scatters, run.skipped, summary.meanings(run))
        scored = run.recipe, run.scorer.sets
        folder.record(scored=provenance.scored_sets(*scored), groups_and_masks=provenance.groups_and_masks(*scored))
        files.write_json(folder.results, results)
    except BaseException:
        console.say("note", f"the training is saved in {folder}, and the same command carries on from its end")
        raise
    finally:
        run.record_skipped()
    summary.announce_run(results, folder)
    return results
