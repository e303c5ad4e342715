"""Each trial's result holds a method of its scheduler, and so its optimizer and its weight.

That is 65,536 bytes of weight and twice as much of Adam's state for each of 11 finished trials.
"""

import torch


def trial(rate):
    model = torch.nn.Linear(128, 128, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(4):
        model(torch.ones(8, 128)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"rate": scheduler.get_last_lr}


results = []
for number in range(12):
    results.append(trial(0.1**number))
