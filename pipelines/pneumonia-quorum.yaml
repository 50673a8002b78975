# PneumoniaMNIST with FedProx, FedVG and top-Q together, closing each round when 70% have arrived.
data: {name: pneumoniamnist}
rounds: 20
algorithm: {kind: fedprox, mu: 0.01}
weighting: {kind: fedvg}
compression: {kind: topq, q: 0.05}
schedule: {kind: quorum, fraction: 0.7}
