"""The process groups that are made for a plan, beside the loop's own."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.pipelines.mesh import PipelineMesh


def sum_of_ranks(group):
    dist.all_reduce(total := torch.tensor([dist.get_rank()]), group=group)
    return total.item()


def after_a_group_of_one_rank():
    half = init_device_mesh("cpu", (2, 2), mesh_dim_names=("halves", "half"))["half"]
    lone = dist.new_group([0])
    (group,) = RankMesh(half).background_groups
    if dist.get_rank() == 0:
        dist.destroy_process_group(lone)
    return sum_of_ranks(group.process_group)


def test_a_part_of_the_ranks_makes_its_groups_whatever_others_each_has(ranks):
    assert ranks.run(after_a_group_of_one_rank) == [1, 1, 5, 5]


def after_a_tie_of_the_end_stages():
    tie = PipelineMesh(RankMesh(DeviceMesh.from_group(dist.new_group(), "cpu"))).among([0, 3])
    half = [[0, 1], [2, 3]][dist.get_rank() // 2]
    own = dist.new_group(half, timedelta(seconds=60), use_local_synchronization=True)
    return tie and sum_of_ranks(tie.process_group), sum_of_ranks(own)


def test_the_loop_can_make_its_own_groups_after_a_pipeline(ranks):
    assert ranks.run(after_a_tie_of_the_end_stages) == [[3, 1], [None, 1], [None, 5], [3, 5]]
