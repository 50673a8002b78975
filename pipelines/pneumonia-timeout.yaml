# PneumoniaMNIST with FedProx, FedVG and top-Q together, closing each round at a deadline.
data: {name: pneumoniamnist}
rounds: 20
algorithm: {kind: fedprox, mu: 0.01}
weighting: {kind: fedvg}
compression: {kind: topq, q: 0.05}
schedule: {kind: timeout, seconds: 2.5}
