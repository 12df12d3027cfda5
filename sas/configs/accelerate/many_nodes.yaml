# Run on each node. --num_processes is the total over all nodes.
#   accelerate launch --config_file configs/accelerate/many_nodes.yaml --num_machines 2 --num_processes 16 \
#       --machine_rank RANK --main_process_ip ADDRESS -m sas run DATA --out DIR
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # sas has its own `precision` key
