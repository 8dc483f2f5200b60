import torch.distributed as dist

from meshplan.adapters.pytorch import capture_source


def hash_of(source):
    return capture_source(source, target="cpu", batch=2, seq=16).hash


def hash_on_first_rank(source):
    return hash_of(source) if dist.get_rank() == 0 else None


def test_the_hash_is_the_same_in_another_process(ranks, tmp_path):
    """The ranks have a seed of their own for `hash`, and one thread."""
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 2}')
    assert ranks.run(hash_on_first_rank, f"hf:{tmp_path}")[0] == hash_of(f"hf:{tmp_path}")
