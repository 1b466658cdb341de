"""Check other people's programs, to see what the rules say of code not written for them. Use `make ecosystem`.

Ignite's examples and MONAI's workflow tests come from their source packages on PyPI, into .cache/upstream, and run
unchanged. The examples get small stand-in data; Ignite's others need a GPU, a TPU, a tracking service, or a pretrained
model and its data. The templates of Ignite's code generator are in no package registry.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from importlib.metadata import version

from run import CACHE, HERE, installed, source_of

import event_recorder as er

MNIST = "--epochs 4 --batch_size 32"
CIFAR = "run --data_path=data --output_path=out --batch_size=32 --num_workers=0 --num_epochs=4 --num_warmup_epochs=1"
#: By name: the file among the examples, and its arguments.
EXAMPLES = {
    "mnist": f"mnist/mnist.py {MNIST}",
    "mnist-tqdm": f"mnist/mnist_with_tqdm_logger.py {MNIST}",
    "mnist-tensorboard": f"mnist/mnist_with_tensorboard.py {MNIST}",
    "mnist-save-resume": f"mnist/mnist_save_resume_engine.py {MNIST} --log_dir logs",
    "reinforce": "reinforcement_learning/reinforce.py --max-episodes 80",
    "actor-critic": "reinforcement_learning/actor_critic.py --max-episodes 80",
    "dcgan": "gan/dcgan.py --dataset cifar10 --dataroot data --workers 0 --batch-size 4 --epochs 2 --g-filters 8 "
    "--d-filters 8 --seed 0 --output-dir out",
    "super-resolution": "super_resolution/main.py --upscale_factor 2 --crop_size 32 --batch_size 8 --threads 0 "
    "--n_epochs 3",
    "neural-style": "fast_neural_style/neural_style.py train --dataset folder --dataroot data --style_image style.png "
    "--image_size 16 --style_size 16 --batch_size 4 --epochs 1 --cuda 0 --checkpoint_model_dir out",
    "siamese": "siamese_network/siamese_network.py --batch-size 32 --epochs 2 --log-interval 1",
    "cifar10": f"cifar10/main.py {CIFAR} --learning_rate=0.025 --validate_every=1 --checkpoint_every=32",
    "cifar10-qat": f"cifar10_qat/main.py {CIFAR} --learning_rate=0.025 --validate_every=1 --checkpoint_every=32",
    "vae": "notebooks/VAE.ipynb",
    "lr-finder": "notebooks/FastaiLRFinder_MNIST.ipynb",
    "fashion-mnist": "notebooks/FashionMNIST.ipynb",
    "time-profiler": "notebooks/HandlersTimeProfiler_MNIST.ipynb",
}
#: By name: the file among MONAI's integration tests, its class, and the method that trains once.
WORKFLOWS = {
    "monai-segmentation": "test_integration_workflows.py IntegrationWorkflows train_and_infer",
    "monai-gan": "test_integration_workflows_gan.py IntegrationWorkflowsGAN test_training",
    "monai-adversarial": "test_integration_workflows_adversarial.py IntegrationWorkflowsAdversarialTrainer "
    "test_training",
}
#: Findings that are right about an example, as `kind:subject`.
TRUE_FINDINGS = {
    # It assigns its PACT activation to a QuantReLU that is already built, which never calls it.
    "cifar10-qat": ["detached-graph:*act_impl.alpha*"],
    # It keeps `model.state_dict()` with no copy, so its second training does not start afresh as it means to.
    "lr-finder": ["wrong-checkpoint-kept:Net"],
}
#: Tiny models wait for their data and their loggers, and a busy machine decides by how much.
TIMING = ["slow-data", "slow-handler", "slowing-down"]


def ignite_example(name):
    """The arguments for Python, and the folders of the libraries that it needs."""
    file, *arguments = EXAMPLES[name].split()
    example = source_of("pytorch-ignite", "0.5.5") / "examples" / file
    minor = int(version("torch").split(".")[1]) + 15  # torchvision 0.17 goes with torch 2.2
    libraries = [
        installed(
            f"torchvision==0.{minor}.*", "fire", "termcolor", "seaborn", "brevitas", "dependencies<2.1", "unfoldNd"
        ),
        installed("gymnasium", "farama-notifications", "cloudpickle"),
    ]
    return [HERE / "stand_ins.py", example, *arguments], libraries


def monai_workflow(name):
    file, *arguments = WORKFLOWS[name].split()
    source = source_of("monai", "1.5.2")  # later source packages have no tests
    libraries = [source, installed("nibabel", "scikit-image", "lazy-loader", "tensorboard", "absl-py")]
    return [HERE / "monai_workflows.py", source / "tests" / "integration" / file, *arguments], libraries


def record(name, folder):
    """Returns the end of its output if it failed."""
    shutil.rmtree(folder, ignore_errors=True)
    arguments, libraries = ignite_example(name) if name in EXAMPLES else monai_workflow(name)
    variables = {
        "IGNITE_DEV_DEBUG": "1",
        "IGNITE_DEV_DEBUG_DIR": str(folder),
        "PYTHONPATH": os.pathsep.join([str(HERE.parent.parent), *map(str, libraries)]),
        "MPLBACKEND": "Agg",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as cwd:
        launch = [sys.executable, *arguments]
        done = subprocess.run(launch, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    return done.stderr[-1500:] if done.returncode else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--reuse", action="store_true", help="check the recordings that exist, and make the rest")
    args = parser.parse_args()
    names = [name for name in EXAMPLES | WORKFLOWS if any(fnmatch(name, glob) for glob in args.only)]
    alarmed = []
    for name in names:
        folder = CACHE / "recordings" / name
        if not (args.reuse and folder.exists()) and (failure := record(name, folder)):
            print(f"{name}: DID NOT RUN\n{failure}", flush=True)
            alarmed.append(name)
            continue
        recording = er.load(folder)
        listed = ", ".join(f"{finding.severity} {finding.kind}" for finding in recording.check()) or "nothing"
        print(f"{name}: {recording.row_count('steps'):,} steps; {listed}", flush=True)
        findings = recording.check([*TIMING, *TRUE_FINDINGS.get(name, [])])
        if unexpected := [
            one for one in findings if one.severity != "note" or (one.kind == "not-checked" and one.rule)
        ]:
            print(*unexpected, sep="\n", flush=True)
            alarmed.append(name)
    print(f"\n{len(names) - len(alarmed)} of {len(names)} programs ran without a false alarm.", *alarmed)
    return int(bool(alarmed))


if __name__ == "__main__":
    sys.exit(main())
