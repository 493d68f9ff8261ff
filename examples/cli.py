"""Lightning's own command line, which knows nothing of torchsure: the YAML file attaches the callback.

python examples/cli.py fit --config configs/diabetes.yaml
"""

from lightning.pytorch.cli import LightningCLI


def main(argv=None):
    return LightningCLI(args=argv)


if __name__ == "__main__":
    main()
