state: {state: stateN}
defaults: {sr: 16000}
session: {intra_op_num_threads: 1}
