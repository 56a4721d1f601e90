"""`vea fetch`: downloads weights into the cache."""

from vea_dist.errors import InputError
from vea_dist.options.commands import FetchOptions
from vea_dist.pipeline.model_cache import ModelCache
from vea_dist.progress import output_logger


def fetch(options: FetchOptions) -> list[str]:
    """Load each model once, and return their names."""
    models = ModelCache(options)
    names = list(
        dict.fromkeys([*options.surrogates, *models.get_base_model_names(options.targets)])
    )
    if not names:
        raise InputError("Name the models to fetch with --surrogates, --targets or --config.")
    models.validate(names)
    for name in names:
        ModelCache(options).load(name)  # a new cache, so that one model is in memory at a time
        output_logger.info("%s is ready.", name)
    return names
