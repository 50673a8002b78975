# Logistic regression on a table of patients, with each hospital as a client. Give the table as data=FILE.
partition: {kind: site}
model: {name: linear}
rounds: 30
