"""Two processes on the CPU give one process's loss and gradients."""

import datetime
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from cann_ops_tilelang.integrations.transformers import enable_dsa
from cann_ops_tilelang.integrations.transformers._dsa import chunks, expanded
from tests.integrations.dsa.families.inputs import DOTS, stock_model
from tests.integrations.dsa.training.inputs import (
    assert_close,
    documents,
    learner,
    loss_and_gradients,
    of_indexers,
    packed,
    padded,
)
from tests.integrations.dsa.training.trainer import train
from tests.integrations.models import Watch
from tests.levels import up_to_level

TOKENS = 48
ROWS = {
    "packed": lambda: packed((30, 1, 17)),
    "padded": lambda: padded((TOKENS, 31)),
    "rank 0 has only padding": lambda: {
        name: pad(x, (TOKENS - 20, 0), value=-100 * (name == "labels"))
        for name, x in padded((20, 7)).items()
    },
}
SMALL = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
LENGTHS = 25, 2, 14, 9


def glm(stage, mesh=None):
    return learner("glm_moe_dsa", stage, mesh=mesh, **SMALL)


def summed(x):
    x = x.detach().clone()
    dist.all_reduce(x)
    return x


def own_tokens(order, batch):
    places = torch.arange(TOKENS).expand(batch, -1)
    if order == "zigzag":
        places = places.unflatten(1, (4, -1))[:, [0, 3, 1, 2]].flatten(1)
    elif order == "shuffled":
        places = torch.rand(places.shape, generator=torch.Generator().manual_seed(0)).argsort(1)
    return places.chunk(2, 1)[dist.get_rank()]


def sharded(whole, order):
    places = own_tokens(order, len(whole["input_ids"]))
    shifted = pad(whole["labels"][:, 1:], (0, 1), value=-100)
    inputs = {name: x.gather(1, places) for name, x in (whole | {"shift_labels": shifted}).items()}
    return inputs if order == "slices" else inputs | {"token_indices": places}


def context_parallel(mesh, stage, rows, order, reentrant=None, fsdp=False):
    whole, model = ROWS[rows](), glm(stage, mesh)
    items = {"num_items_in_batch": (whole["labels"] >= 0).sum()}
    loss, expected = loss_and_gradients(glm(stage), whole | items)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    if fsdp:
        shard(model, mesh)
    own_loss, got = loss_and_gradients(model, sharded(whole, order) | items)
    torch.testing.assert_close(summed(own_loss), loss)
    assert_close({name: 2 * x if fsdp else summed(x) for name, x in got.items()}, expected)


def mean_over_own_tokens(mesh, stage):
    whole = ROWS["padded"]()
    inputs, expected = sharded(whole, "slices"), learner("deepseek_v32", stage)(**whole)
    got = learner("deepseek_v32", stage, mesh=mesh)(**inputs).indexer_loss
    share = inputs["attention_mask"].sum() / whole["attention_mask"].sum()
    torch.testing.assert_close(summed(got * share), expected.indexer_loss)


@torch.no_grad()
def evaluation(mesh, **settings):
    whole = packed((130, 62))
    plain = enable_dsa(learner("deepseek_v32", None).eval(), **settings)
    expected = plain(**whole).logits.chunk(2, 1)[dist.get_rank()]
    inputs = {name: x.chunk(2, 1)[dist.get_rank()] for name, x in whole.items()}
    got = enable_dsa(plain, context_parallel=mesh, **settings)(**inputs).logits
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def family_in_context_parallel(mesh, family, stage):
    whole, model = ROWS["packed"](), stock_model(family, index_topk=8).train()
    items = {"num_items_in_batch": (whole["labels"] >= 0).sum()}
    _, expected = loss_and_gradients(enable_dsa(model, train_indexer=stage), whole | items)
    enable_dsa(model, train_indexer=stage, context_parallel=mesh)
    _, got = loss_and_gradients(model, sharded(whole, "zigzag") | items)
    assert_close({name: summed(x) for name, x in got.items()}, expected)


@torch.no_grad()
def tensor_parallel(_, family):
    model, inputs = stock_model(family), padded((20, 7))
    folder = f"{os.environ['TEST_FOLDER']}-{family}"
    model.save_pretrained(folder)
    dist.barrier()
    split = type(model).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    with Watch() as watch:
        got = enable_dsa(split)(**inputs).loss
    assert watch.calls["_sparse_mla_forward"][0][0].shape[1] == 2  # heads
    torch.testing.assert_close(got, model(**inputs).loss)


def shard(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def in_trainer(_, stage, parallel, reentrant=None, frozen=False):
    items = {"num_items_in_batch": sum(LENGTHS) - len(LENGTHS)}
    model, options = glm(stage), {}
    _, expected = loss_and_gradients(model, packed(LENGTHS) | items)
    if parallel == "fsdp":
        model.save_pretrained(os.environ["TEST_FOLDER"])
        dist.barrier()
        sharding = DistributedConfig(fsdp_size=2)
        model = AutoModelForCausalLM.from_pretrained(
            os.environ["TEST_FOLDER"], distributed_config=sharding
        )
        assert isinstance(enable_dsa(model, train_indexer=stage).model.layers[0], FSDPModule)
    if reentrant is not None:
        options["activation_checkpointing"] = True
        options["activation_checkpointing_kwargs"] = {"use_reentrant": reentrant}
    if frozen:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".indexer." in name)
        options["compute_loss_func"] = lambda output, *_, **__: output.indexer_loss
    record = train(
        model, documents(*LENGTHS), 1, 2, gradient_accumulation_steps=2, learning_rate=0, **options
    )
    assert len(record.indexer_losses) == 4
    for got in record.gradients:
        assert_close(got, of_indexers(expected) if frozen else expected)


def case(function, *arguments, **options):
    words = [function.__name__, *map(str, arguments), *(f"{k}={v}" for k, v in options.items())]
    return "-".join(words), lambda mesh: function(mesh, *arguments, **options)


def in_both_stages(function, *arguments, **options):
    return [case(function, stage, *arguments, **options) for stage in ("sparse", "dense")]


CASES = dict(
    up_to_level(
        in_both_stages(context_parallel, "packed", "zigzag", reentrant=True),
        [
            *in_both_stages(context_parallel, "rank 0 has only padding", "slices"),
            *in_both_stages(context_parallel, "padded", "shuffled", reentrant=False, fsdp=True),
            case(mean_over_own_tokens, "sparse"),
            case(evaluation, block_topk=2, k_block_size=32),
            case(in_trainer, "sparse", "ddp", reentrant=True),
            case(in_trainer, "dense", "ddp"),
            case(in_trainer, "sparse", "fsdp", reentrant=False),
            case(in_trainer, "dense", "fsdp", frozen=True),
            case(family_in_context_parallel, "mistral_large4", "sparse"),
            case(tensor_parallel, "hy_v4"),
        ],
        [
            *in_both_stages(context_parallel, "packed", "slices"),
            case(context_parallel, None, "packed", "zigzag"),
            case(mean_over_own_tokens, "dense"),
            case(evaluation),
            case(family_in_context_parallel, "mistral_large4", "dense"),
            case(family_in_context_parallel, "hy_v4", "dense"),
            case(family_in_context_parallel, "hy_v4_vl", "sparse"),
            case(family_in_context_parallel, "axk2", "sparse"),
            *(case(tensor_parallel, family) for family in ("axk2", DOTS)),
            *in_both_stages(in_trainer, "ddp", reentrant=False),
            *in_both_stages(in_trainer, "ddp", frozen=True),
            *in_both_stages(in_trainer, "fsdp"),
            *in_both_stages(in_trainer, "fsdp", reentrant=True),
            *in_both_stages(in_trainer, "fsdp", reentrant=False, frozen=True),
        ],
    )
)


def worker(rank, folder):
    """Leaves a file for each case that it began, which is empty if the case passed."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "TEST_FOLDER": str(folder / "model")}
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    torch.set_num_threads(1)
    chunks._TOKENS, expanded._KEY_TILE = 20, 8
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for number, run in enumerate(CASES.values()):
        try:
            run(mesh)
        except Exception:
            (folder / f"{number}.{rank}").write_text(traceback.format_exc())
            break  # The other rank may be waiting in a collective.
        (folder / f"{number}.{rank}").touch()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    multiprocessing.set_forkserver_preload([__name__])  # so that they import it all only once
    torch.multiprocessing.start_processes(worker, (folder,), nprocs=2, start_method="forkserver")
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(reports, name):
    for rank in range(2):
        report = (reports / f"{list(CASES).index(name)}.{rank}").read_text()
        assert not report, report
