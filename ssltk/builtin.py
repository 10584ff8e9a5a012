"""The built-in components, registered through the same hooks as any plugin's."""

from ssltk.constraints import anchor, koleo, patch_consistency, sigreg
from ssltk.constraints import distill as distill_constraint
from ssltk.constraints import supervised as supervised_constraint
from ssltk.encoders.adapter import TimmEncoder, TransformersEncoder
from ssltk.evaluators import (
    classifier,
    domain_probe,
    geometry,
    knn,
    linear,
    multilabel,
    rankme,
    retrieval,
    segmentation,
    svm,
)
from ssltk.heads import (
    aet,
    barlow_twins,
    byol,
    dino,
    dinov2,
    distill,
    lejepa,
    mae,
    moco,
    nnclr,
    rotnet,
    simclr,
    simsiam,
    supervised,
    swav,
    vicreg,
)
from ssltk.hookspecs import hookimpl
from ssltk.views import geometric, multi_view, photometric, projective, rotations, spectral


@hookimpl
def ssltk_augmentations() -> dict[str, type]:
    return {
        "crop": geometric.Crop,
        "center_crop": geometric.CenterCrop,
        "flip": geometric.Flip,
        "quarter_turn": geometric.QuarterTurn,
        "warp": projective.Warp,
        "color_jitter": photometric.ColorJitter,
        "grayscale": photometric.Grayscale,
        "blur": photometric.Blur,
        "solarize": photometric.Solarize,
        "gain": spectral.Gain,
        "noise": spectral.Noise,
        "drop_bands": spectral.DropBands,
    }


@hookimpl
def ssltk_view_generators() -> dict[str, type]:
    return {"multi_view": multi_view.MultiView, "rotations": rotations.Rotations, "projective": projective.Projective}


@hookimpl
def ssltk_encoders() -> dict[str, type]:
    return {"timm": TimmEncoder, "transformers": TransformersEncoder}


@hookimpl
def ssltk_heads() -> dict[str, type]:
    return {
        "byol": byol.Byol,
        "simsiam": simsiam.SimSiam,
        "rotnet": rotnet.RotNet,
        "aet": aet.Aet,
        "simclr": simclr.SimClr,
        "moco": moco.MoCo,
        "barlow_twins": barlow_twins.BarlowTwins,
        "vicreg": vicreg.VicReg,
        "dino": dino.Dino,
        "dinov2": dinov2.DinoV2,
        "swav": swav.SwAV,
        "nnclr": nnclr.NnClr,
        "lejepa": lejepa.LeJepa,
        "mae": mae.Mae,
        "distill": distill.Distill,
        "supervised": supervised.Supervised,
    }


@hookimpl
def ssltk_constraints() -> dict[str, type]:
    return {
        "anchor": anchor.Anchor,
        "distill": distill_constraint.Distill,
        "supervised": supervised_constraint.Supervised,
        "koleo": koleo.KoLeo,
        "patch_consistency": patch_consistency.PatchConsistency,
        "sigreg": sigreg.SigReg,
    }


@hookimpl
def ssltk_evaluators() -> dict[str, type]:
    return {
        "classifier": classifier.Classifier,
        "knn": knn.Knn,
        "linear": linear.Linear,
        "svm": svm.Svm,
        "multilabel": multilabel.Multilabel,
        "retrieval": retrieval.Retrieval,
        "segmentation": segmentation.Segmentation,
        "rankme": rankme.RankMe,
        "geometry": geometry.Geometry,
        "domain_probe": domain_probe.DomainProbe,
    }
