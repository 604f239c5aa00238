"""What programs do with `.grad`. Each loop is one iteration, and returns what it saw."""

import copy
import io
import math

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

from support.training import randn

LOOPS = {}


class Run:
    def __init__(self, make_optimizer, device="cpu"):
        self.params = [nn.Parameter((randn(shape, 0) / 3).to(device)) for shape in ((12, 12), (12,), (12, 12))]
        self.model, self.optimizer = nn.ParameterList(self.params), make_optimizer(self.params)
        self.device, self.number, self.kept = device, 0, {}

    @property
    def grads(self):
        return [param.grad for param in self.params if param.grad is not None]

    def loss(self, whole=True):
        first, bias, second = self.params
        self.number += 1
        hidden = (randn((4, 12), self.number).to(self.device) @ first + bias).tanh()
        return (hidden @ second if whole else hidden).square().sum()

    def backward(self, whole=True):
        self.loss(whole).backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


def outcome(name, make_optimizer, device="cpu"):
    run = Run(make_optimizer, device)
    seen = [LOOPS[name](run, iteration) for iteration in range(4)]
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), [seen, run.params])


def loop(function):
    LOOPS[function.__name__] = function


def edit(name, change):
    """A loop that changes two accumulated gradients, and then adds a third."""

    def function(run, iteration):
        run.backward()
        run.backward()
        seen = change(run)
        if iteration % 2:
            run.backward()
        run.step()
        return seen

    LOOPS[name] = function


for order in (2, 1, 3, 0, math.inf):
    edit(f"clip_by_norm_{order}", lambda run, order=order: clip_grad_norm_(run.params, 0.5, order))
edit("clip_a_subset", lambda run: clip_grad_norm_(run.params[1:], 0.5))
edit("clip_twice", lambda run: [clip_grad_norm_(run.params, limit) for limit in (2, 0.5, 9)])
edit("clip_in_two_calls", lambda run: clip_grads_with_norm_(run.params, 0.5, get_total_norm(run.grads)))
edit("clip_by_value", lambda run: clip_grad_value_(run.params, 0.1))
edit("scale", lambda run: [grad.data.mul_(-3).div_(7).norm() for grad in run.grads])
edit("divide_by_a_tensor", lambda run: [grad.div_(run.params[1].detach().norm()).norm(1) for grad in run.grads])
edit("norms_of_parts", lambda run: [run.grads[0].norm(dim=0), run.grads[0][2:5].norm(), run.grads[1].abs().max()])
edit("norm_keeping_dimensions", lambda run: torch.linalg.vector_norm(run.grads[0], dim=(0, 1), keepdim=True))
edit("mask", lambda run: [grad.masked_fill_(grad > 0, 0).sum() for grad in run.grads])
edit("write_through_views", lambda run: [run.grads[0].t()[3].zero_().sum(), run.grads[2].view(-1)[:7].mul_(5).sum()])
edit("write_by_index", lambda run: run.grads[0].__setitem__((slice(None), 1), 2.0))
edit("decay", lambda run: [param.grad.add_(param.detach(), alpha=0.5).sum() for param in run.params])
edit("add_one_to_another", lambda run: run.grads[0].add_(run.grads[2]).sum())
edit("assign", lambda run: setattr(run.params[0], "grad", torch.ones_like(run.params[0])))
edit("assign_a_result", lambda run: setattr(run.params[0], "grad", run.grads[0].sign()))
edit("assign_a_view", lambda run: setattr(run.params[0], "grad", run.grads[0].t()))
edit("assign_anothers", lambda run: setattr(run.params[0], "grad", run.grads[2].clone()))
edit("assign_data", lambda run: setattr(run.grads[0], "data", run.grads[0].data * 3))
edit("discard_one", lambda run: setattr(run.params[0], "grad", None))
edit("discard_all", lambda run: run.model.zero_grad())
edit("zero_as_old_programs_do", lambda run: [grad.detach_().zero_().norm() for grad in run.grads[:2]])
edit("flatten", lambda run: torch.cat([grad.flatten() for grad in run.grads]))
edit("copy", lambda run: [copy.deepcopy(run.grads[1]), run.grads[1].tolist(), run.grads[1].cpu().clone()])


@loop
def foreach(run, iteration):
    run.backward()
    torch._foreach_mul_(run.grads, [1.0, 2.0, 3.0])
    torch._foreach_clamp_max_(run.grads, 1.0)
    torch._foreach_div_(run.grads, 2)
    seen = torch._foreach_norm(run.grads), torch._foreach_abs(run.grads)
    run.step()
    return seen


@loop
def exchange_data(run, iteration):
    run.backward()
    first, _, second = run.grads
    first.data, second.data = second.data.t(), first.data
    run.step()


@loop
def save(run, iteration):
    run.backward()
    torch.save(run.grads, file := io.BytesIO())
    run.step()
    return torch.load(io.BytesIO(file.getvalue()))


@loop
def keep_zeros(run, iteration):
    run.backward(whole=iteration % 2 == 0)
    run.optimizer.step()
    (run.model if iteration % 3 else run.optimizer).zero_grad(set_to_none=False)


@loop
def read_after_the_step(run, iteration):
    run.optimizer.zero_grad()
    run.backward()
    clip_grad_norm_(run.params, 0.5)
    run.optimizer.step()
    return [grad.clone() for grad in run.grads]


@loop
def hold_one_tasks_gradients_while_taking_anothers(run, iteration):
    run.backward()
    first = run.grads
    run.optimizer.zero_grad()
    run.backward()
    for grad, other in zip(run.grads, first, strict=True):
        grad.sub_(other * (grad * other).sum() / other.norm() ** 2)
    run.step()
    return [grad.clone() for grad in first]


@loop
def add_noise_from_a_buffer_that_is_used_again(run, iteration):
    def add_noise(param):
        param.grad.add_(noise.fill_(1))
        noise.zero_()

    noise = torch.empty_like(run.params[0])
    with run.params[0].register_post_accumulate_grad_hook(add_noise):
        run.backward()
    add_noise(run.params[2])
    run.step()


@loop
def other_hooks(run, iteration):
    seen = []
    with (
        run.params[0].register_hook(lambda grad: grad * 2),
        run.params[2].register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.clamp_(-1, 1).sum())),
    ):
        run.backward()
        run.backward()
    run.step()
    return seen


@loop
def penalise_the_gradient(run, iteration):
    run.loss().backward(create_graph=True)
    sum(grad.square().sum() for grad in run.grads).backward()
    run.step()


@loop
def grad_scaler(run, iteration):
    scaler = run.kept.setdefault("scaler", torch.amp.GradScaler(run.params[0].device.type, init_scale=1024))
    for _ in range(2):
        scaler.scale(run.loss() * (math.inf if iteration == 1 else 1e17 if iteration == 2 else 1)).backward()
    scaler.unscale_(run.optimizer)
    clip_grad_value_(run.params, 9) if iteration == 2 else clip_grad_norm_(run.params, 0.5)
    scaler.step(run.optimizer)
    scaler.update()
    run.optimizer.zero_grad()
    return scaler.get_scale()


@loop
def convert_the_model_between_passes(run, iteration):
    run.backward()
    run.model.double().float()
    run.backward()
    run.step()
