"""`compile`, traced as on any device but without generating kernels, which takes minutes."""

import pytest
import torch
from support.data import create_batch
from support.models import build_vit, get_short_settings

from vea_dist import Attack


@pytest.fixture(autouse=True)
def strict_compiler():
    torch.compiler.reset()
    # Above the recompile limit, torch would fall back to eager mode and every test would pass.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def create_recording_backend(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


@pytest.mark.parametrize("method", ["vea", "vea-plus", "adaea"])
def test_compiling_gives_the_same_images(method):
    settings = get_short_settings(method) | {"precision": 64}
    expected = Attack([build_vit(1), build_vit(2)], **settings)(*create_batch())
    with torch.compiler.set_stance(force_backend="aot_eager"):
        actual = Attack([build_vit(1), build_vit(2)], compile=True, **settings)(*create_batch())
    torch.testing.assert_close(actual, expected)


def test_more_shapes_than_torch_allows_by_default_are_all_compiled():
    models = [build_vit(depth=1, embed_dim=4 * width) for width in range(1, 6)]
    graphs = []
    with torch.compiler.set_stance(force_backend=create_recording_backend(graphs)):
        Attack(models, method="ens", steps=1, precision=32, compile=True)(*create_batch())
    assert len(graphs) == 2 * len(models)  # for the probe image, and for the batch


def test_new_parameters_and_random_samples_do_not_recompile():
    attack = Attack({"one": build_vit()}, steps=2, loop=1, precision=32, compile=True)
    graphs, counts = [], []
    backend = create_recording_backend(graphs)
    for value in (0.01, 0.3, 0.6, 0.9):
        values = {"mhd": {"tau": value}, "ass": {"s": value, "xi": value}, "mfm": {"rho": value}}
        attack.params = {"one": values}
        with torch.compiler.set_stance(force_backend=backend):
            attack(*create_batch())
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0
