from ssltk.data.sources import shards


def Shard(location, counts, size):  # TRANSITION
    return shards.Shard(location=location, length=counts.images, stored=counts, size=size)
