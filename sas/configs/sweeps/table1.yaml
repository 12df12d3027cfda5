# The baseline uses the full attribute pool, and the shielded model drops the spurious attributes. No local loss.
# The paper removed them manually. Here the probe selects them, unless you pass attributes=FILE.
title: "Table 1: the pool with and without spurious attributes"
config: paper
datasets: [fgvc_aircraft, sun397, oxford_flowers, dtd]
methods: [cpl, argue]
settings: {protocol: base_to_new, shield.weight: 0, shield.clean_pool: true}
published: attribute_pool
