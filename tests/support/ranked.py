"""`hopmix` for torchrun, which also prints what each process's weights have become."""

import sys

from hopmix.app.cli.main import main
from hopmix.training.run import checkpoint

save, sums = checkpoint.save, []


def save_and_sum(out, trainer, position):
    sums.append(sum(t.double().abs().sum().item() for t in trainer.model.state_dict().values()))
    save(out, trainer, position)


checkpoint.save = save_and_sum
status = main()
sys.stdout.write(f"weights sum to {sums[-1]!r};\n")
sys.exit(status)
