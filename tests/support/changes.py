"""Random layout changes that keep a topic at a few segments."""


async def change_layout(admin, topic, rng):
    active = (await admin.layout(topic)).active
    place = rng.randrange(len(active))
    if rng.random() < 0.15:
        await admin.rebucket(topic, active[place].id, len(active[place]._bucket_splits) + 2)
    elif place and (len(active) > 6 or rng.random() < 0.4):
        await admin.merge(topic, active[place - 1].id, active[place].id)
    else:
        await admin.split(topic, active[place].id)
