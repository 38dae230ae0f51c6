"""An async trainer on a live source: actors put rollouts on a queue, and the learner trains as they arrive."""

import asyncio

import numpy as np
import torch

import streamload as sl


async def act(queue, policy, seed):
    """Plays a game in which the right action is the sign of the observation's first number."""
    rng = np.random.default_rng(seed)
    while True:
        observations = rng.normal(size=(rng.integers(5, 30), 4)).astype(np.float32)
        with torch.no_grad():
            actions = torch.distributions.Categorical(logits=policy(torch.from_numpy(observations))).sample().numpy()
        rewards = (actions == (observations[:, 0] > 0)).astype(np.float32)
        await queue.put({"observations": observations, "actions": actions, "rewards": rewards})


async def rollouts(queue):
    while True:
        yield await queue.get()


async def main():
    policy, queue = torch.nn.Linear(4, 2), asyncio.Queue(maxsize=8)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    actors = [asyncio.create_task(act(queue, policy, seed)) for seed in range(4)]
    # With prefetch=0, rollouts are taken from the queue only when the learner asks for a batch.
    loader = sl.Loader(rollouts(queue), batch_size=8, collate={"rewards": sl.Pad(mask="real")}, prefetch=0, steps=60)
    means = []
    async with loader:
        async for batch in loader:
            rewards, real = batch["rewards"], batch["real"]
            chosen = torch.distributions.Categorical(logits=policy(batch["observations"])).log_prob(batch["actions"])
            optimizer.zero_grad()
            (-chosen * (rewards - rewards[real].mean()))[real].mean().backward()
            optimizer.step()
            means.append(rewards[real].mean().item())
    for actor in actors:
        actor.cancel()
    print(f"reward rose from {means[0]:.2f} to {means[-1]:.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    asyncio.run(main())
