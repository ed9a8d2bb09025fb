"""TEMPORARY: delete this module once nothing imports it."""

from nce_lm.base.checksums import checksum as checksum  # TEMPORARY
from nce_lm.base.checksums import checksum_of as checksum_of  # TEMPORARY
from nce_lm.base.compression import COMPRESSED as COMPRESSED  # TEMPORARY
from nce_lm.base.compression import compressing as compressing  # TEMPORARY
from nce_lm.base.compression import zstd as zstd  # TEMPORARY
from nce_lm.base.paths import cache_folder as cache_folder  # TEMPORARY
from nce_lm.base.signals import on_stop_signal as on_stop_signal  # TEMPORARY
from nce_lm.base.strings import as_json as as_json  # TEMPORARY
from nce_lm.devices.gpus import may_use_gpu as may_use_gpu  # TEMPORARY
from nce_lm.devices.limits import allowed_cores as allowed_cores  # TEMPORARY
from nce_lm.devices.limits import allowed_memory as allowed_memory  # TEMPORARY
from nce_lm.devices.ranks import ALONE as ALONE  # TEMPORARY
from nce_lm.devices.ranks import Place as Place  # TEMPORARY
from nce_lm.devices.ranks import find_place as find_place  # TEMPORARY
from nce_lm.devices.tuning import tuned_for as tuned_for  # TEMPORARY
