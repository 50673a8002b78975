# PneumoniaMNIST with FedProx, FedVG and top-Q together, waiting for every client.
data: {name: pneumoniamnist}
rounds: 20
algorithm: {kind: fedprox, mu: 0.01}
weighting: {kind: fedvg}
compression: {kind: topq, q: 0.05}
schedule: {kind: sync}
