from nce_lm.pipelines.output.destinations import Destination as Destination  # TEMPORARY
from nce_lm.pipelines.output.destinations import Streams as Streams  # TEMPORARY
from nce_lm.pipelines.output.folders import Folders as Folders  # TEMPORARY
from nce_lm.pipelines.output.shard_names import find_shards as find_shards  # TEMPORARY
