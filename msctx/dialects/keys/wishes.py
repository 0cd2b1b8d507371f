"""What a config asks of the training, also under a key that nothing reads. A rehearsal holds the trainer to it."""

from dataclasses import dataclass
from typing import Any

from msctx.dialects.keys.other_names import OTHER_NAMES
from msctx.dialects.keys.unread import NO_VALUE, unread_keys
from msctx.job import Job
from msctx.job.setting import Setting, absent


@dataclass(frozen=True)
class Wishes:
    """Each is absent where the config says nothing."""

    learning_rate: Setting[Any]
    weight_decay: Setting[Any]
    clip_norm: Setting[Any]
    adapters: Setting[Any]
    adapter_rank: Setting[Any]
    aux_loss: Setting[Any]
    save_interval: Setting[Any]


def wishes_of(job: Job) -> Wishes:
    meant = {each.meaning.key: each for each in unread_keys(job) if each.meaning and each.setting.value}

    def wish(name: str) -> Setting[Any]:
        key = next(row.key_in(job) for row in OTHER_NAMES if name in row.names.split())
        if (stated := job.field(key)).given:
            return stated
        unread = meant.get(key)
        return unread.setting if unread and unread.meaning and unread.meaning.value is not NO_VALUE else absent()

    rate = wish("learning_rate")
    if job.field("lr_scale").if_known() or job.schedule.groups:
        rate = absent()
    elif not rate.given:
        rate = job.field("optimizer.learning_rate")
    clips_nothing = job.field("runner_wrapper.use_clip_grad").if_known() is False
    return Wishes(
        learning_rate=rate,
        weight_decay=wish("weight_decay"),
        clip_norm=absent() if clips_nothing else wish("max_grad_norm"),
        adapters=wish("pet_config"),
        adapter_rank=wish("lora_rank"),
        aux_loss=wish("router_aux_loss_coef"),
        save_interval=wish("save_steps"),
    )
