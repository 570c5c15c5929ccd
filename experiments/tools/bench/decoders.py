"""The benchmarks on small decoders: training, the probe sweep, and a program's labels."""

import warnings
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from experiments.method.examples import FIT, TEST
from experiments.method.probe import STRENGTHS, fit_probes
from experiments.rasp.examples.sample import read_samples
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.plan import Plan, make_plan
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup, product_rate
from experiments.tools.bench.torch_decoder import trainer
from jax_rasp.decoder.batches import training_batches
from jax_rasp.decoder.optimizer import NEWTON_SCHULZ_STEPS
from jax_rasp.decoder.precision import training_precision
from jax_rasp.decoder.settings import DecoderSettings
from jax_rasp.decoder.train import Stepper, initial_snapshot, train
from jax_rasp.language.program import trace
from jax_rasp.probe import fitted_rows
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.regions import OUTPUT
from jax_rasp.tasks.task import lengths_of, padded
from jax_rasp.tasks.tracing import trace_rows
from stats.edits import EMBEDDING

_TINY = {"width": "16", "depth": "1", "batch_size": "8", "probe_tokens": "100", "test_length": "32"}


def _count(setup: Setup, preset: str = "quick", steps: int | None = None) -> Plan:
    changes = {"seed": str(setup.seed)}
    if steps:
        changes["steps"] = str(steps)
    if setup.small:
        changes |= _TINY | {"heads": "2"}
    return make_plan("count", preset, changes)


def _step_flops(settings: DecoderSettings) -> float:
    """The matrix products of one step: forward, twice that backward, and Muon's."""
    depth, width = settings.decoder.depth, settings.decoder.width
    hidden, seq = settings.decoder.mlp_ratio * width, settings.data.train_length - 1
    sides = (3 * width, width, hidden, hidden)
    token = depth * width * (sum(sides) + 2 * seq) + width * settings.data.vocab_size
    muon = depth * NEWTON_SCHULZ_STEPS * sum(2 * width**2 * (2 * side + width) for side in sides)
    return 6 * token * seq * settings.training.batch_size + (muon if settings.training.muon else 0)


def _jax_rate(settings: DecoderSettings, setup: Setup) -> float:
    size = setup.product_size
    square = jax.random.normal(jax.random.key(0), (size, size), training_precision(settings).dtype)
    return product_rate(lambda: jnp.matmul(square, square).block_until_ready(), size)


def _training(setup: Setup, preset: str, steps: int) -> Benchmark:
    plan = _count(setup, preset)
    settings, start = plan.settings, initial_snapshot(plan.settings)
    batches = list(islice(training_batches(plan.task, settings), 4 if setup.small else steps))
    stepper = Stepper(settings)

    def ours() -> np.ndarray:
        stepper.restart(start)
        return np.array(jax.device_get([stepper.step(batch) for batch in batches]))

    def pytorch(compiled: bool) -> Entry:
        run = trainer(settings, start.params, setup.device, compiled=compiled)
        return Entry(partial(run, batches))

    target = np.nan if setup.on_cpu else 1.3
    peers = [Peer("PyTorch, eager", partial(pytorch, False), target)]
    if not setup.small:  # compiling takes a minute at any size
        peers.append(Peer("PyTorch, compiled", partial(pytorch, True), target))
    return Benchmark(
        size=f"{len(batches)} steps of {preset} count",
        ours=Entry(ours),
        peers=peers if preset == "quick" else (),
        tolerance=1e-2,
        flops=len(batches) * _step_flops(settings),
        rate=partial(_jax_rate, settings, setup),
        least_share=np.nan if preset == "quick" else 0.35,
    )


def training(setup: Setup) -> Benchmark:
    """The answers are the losses, from the same weights and batches."""
    return _training(setup, "quick", 200)


def paper_training(setup: Setup) -> Benchmark:
    return _training(setup, "paper", 3 if setup.on_cpu else 100)


def probes(setup: Setup) -> Benchmark:
    """The answers are each intermediate's accuracy on unseen sequences, at each layer's chosen
    strength. The activations are those of a briefly trained model."""
    plan = _count(setup, steps=4 if setup.small else 500)
    subject = Subject.decoder(plan, train(plan.task, plan.settings).params)
    samples = {name: subject.sampler.sample(name, OUTPUT) for name in subject.regions}
    first, sites = next(iter(samples.values())), [EMBEDDING, *subject.layers]
    (x,) = read_samples(subject.models.trained(), [first], sites).values()
    known, new = first.rows(FIT), first.rows(TEST)
    fit, test, groups = x[known], x[new], first.groups[known]
    targets = {name: sample.labels[known] for name, sample in samples.items()}
    truth = {name: sample.labels[new] for name, sample in samples.items()}
    names = list(truth)[-1:] if setup.small else list(truth)

    def accuracy(name: str) -> np.ndarray:
        sweep = fit_probes(fit, targets[name], groups, seeds=[0])
        return (sweep.predict(test) == truth[name]).mean(axis=(1, 2))

    def ours() -> np.ndarray:
        return np.stack([accuracy(name) for name in names])

    def scikit_learn(name: str, layer: int) -> float:
        """Each fit starts from that of the stronger penalty before it."""
        fitted, labels, found = fitted_rows(groups, 0), targets[name], []
        mean, scale = fit[:, layer].mean(axis=0), fit[:, layer].var(axis=0).mean() ** 0.5
        x, unseen = ((rows[:, layer] - mean) / scale for rows in (fit, test))
        probe = LogisticRegression(max_iter=1000, warm_start=True)
        for strength in STRENGTHS:
            probe.C = (2 if len(np.unique(labels)) == 2 else 1) / (strength * fitted.sum())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                warnings.filterwarnings("ignore", "The number of unique classes")
                probe.fit(x[fitted], labels[fitted])
            found.append(
                (probe.score(x[~fitted], labels[~fitted]), probe.score(unseen, truth[name]))
            )
        return max(found, key=lambda scores: scores[0])[1]

    layers = range(fit.shape[1])
    loop = Entry(
        lambda: np.array([[scikit_learn(name, layer) for layer in layers] for name in names]),
        warm_up=partial(scikit_learn, names[-1], 0),
    )
    return Benchmark(
        size=f"{len(fit):,} tokens of count, {len(names)} intermediates × {len(layers)} layers × "
        f"{len(STRENGTHS)} strengths",
        ours=Entry(ours),
        peers=[Peer("scikit-learn", lambda: loop, 3 if setup.on_cpu else 50)],
        tolerance=0.01,
    )


def labels(setup: Setup) -> Benchmark:
    """The peer is our own eager interpreter, whose every operation is a few NumPy calls."""
    task, rng = _count(setup).task, np.random.default_rng(setup.seed)
    lengths = rng.choice(range(7, 31), 100 if setup.small else 10_000)
    rows = padded((task.sample(rng, 1, length, 218)[0] for length in lengths), 30)
    scored = is_scored(rows)

    def ours() -> np.ndarray:
        return np.stack(list(trace_rows(task.program, rows).intermediates.values()))[:, scored]

    def one_at_a_time() -> np.ndarray:
        found = np.zeros((3, *rows.shape), np.int32)
        for number, length in enumerate(lengths_of(rows)):
            values = trace(task.program, rows[number, :length]).intermediates.values()
            found[:, number, :length] = list(values)
        return found[:, scored]

    return Benchmark(
        size=f"{len(rows):,} sequences of count",
        ours=Entry(ours),
        peers=[Peer("NumPy, one at a time", lambda: Entry(one_at_a_time), 100)],
    )
