# The last 100B tokens of an ultrabert-380m run, at 32,768 tokens a row.
base: ultrabert-380m
branch: ???
model: {rope_parameters: {full_attention: {rope_theta: 2560000.0}}}
stop_at: null
batch_size: 128
data: {length: 32768}
