from copy import deepcopy

import pytest
import torch

from hopmix.training.run.optim import KernelMuon


@pytest.mark.parametrize("shape", [(32, 48, 3, 3), (96, 16, 1, 1)])
def test_muon_takes_the_steps_of_torchs_own_and_goes_on_from_its_state(shape):
    torch.manual_seed(0)
    kernel = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()

    def rows(tensor):
        return tensor.detach().permute(0, 2, 3, 1).flatten(1).clone()

    matrix = rows(kernel)
    settings = {"ns_steps": 4, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.8}
    theirs = torch.optim.Muon([matrix], lr=0.1, weight_decay=0.5, **settings)
    ours = KernelMuon([kernel], decay=0.5, momentum=0.8)
    matrix.grad = torch.randn_like(matrix)
    theirs.step()
    ours.load_state_dict(deepcopy(theirs.state_dict()))
    moved = matrix.clone(), rows(kernel)
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = rows(kernel.grad)
        theirs.step()
        ours.step()
    wanted, found = matrix - 0.95**3 * moved[0], rows(kernel) - 0.95**3 * moved[1]
    assert (found - wanted).norm() < 0.03 * wanted.norm()
