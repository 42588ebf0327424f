"""Define the models, without scikit-learn: each is one dataclass of options, solve and results."""

import importlib
import pkgutil
from collections.abc import Iterator

from streamcca.models.model import Model
from streamcca.models.saved import Record, decode_options, decode_state, encode_model
from streamcca.moments.serialization import translate_decode_errors
from streamcca.moments.stats import Stats


def _find_model_classes() -> Iterator[tuple[str, type[Model]]]:
    """Yield each class in this package's modules that declares its own `_name`."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for name, member in vars(importlib.import_module(module.name)).items():
            if isinstance(member, type) and vars(member).get("_name") == name:
                yield name, member


#: A saved file or a command can name only these.
MODEL_CLASSES = dict(_find_model_classes())


def restore_model(record: Record, stats: Stats | None, origin: str) -> Model:
    """Return the fitted model of a saved file. `origin` names the file in errors."""
    with translate_decode_errors(origin, "model"):
        model = MODEL_CLASSES[record["class"]](**decode_options(record))
        snapshot = model._create_copy(**decode_state(record, stats))
        if record.get("pending"):
            model = type(model)(**decode_options(record["pending"]))
    return model._set_snapshot(snapshot)


def update_model_record(record: Record, before: Stats, after: Stats) -> Record:
    """Return `record` for the updated statistics `after`, keeping each component's sign."""
    model = restore_model(record, before, "The saved file")
    if record.get("pending"):
        model._check_options(after.schema)
    return encode_model(model._resume_from(model._get_snapshot(), after), None)
