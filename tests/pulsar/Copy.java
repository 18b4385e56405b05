import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.Set;
import java.util.function.BiConsumer;
import org.apache.pulsar.client.api.v5.Message;
import org.apache.pulsar.client.api.v5.Producer;
import org.apache.pulsar.client.api.v5.PulsarClient;
import org.apache.pulsar.client.api.v5.PulsarClientException;
import org.apache.pulsar.client.api.v5.Transaction;
import org.apache.pulsar.client.api.v5.config.BatchingPolicy;
import org.apache.pulsar.client.api.v5.config.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.v5.config.TransactionPolicy;
import org.apache.pulsar.client.api.v5.schema.Schema;

/**
 * Copies a topic in transactions, as carefully as the Java client's API allows.
 *
 * <p>It awaits each send before the next. A commit does not wait for sends, and with ZooKeeper
 * those in flight together are stored out of order, which makes the client reconnect and resend.
 * After any abort it reopens the consumer, since a stream would otherwise skip those messages.
 */
final class Copy {
  private final Peer.Job job;
  private final String url, topic, to, subscription, name;
  private final Peer.Mode mode;
  private final int batchSize, lifetime, abortOneIn;
  private final Random random;

  /** What the two kinds of consumer have in common. */
  private record Source(
      Peer.Receiver receiver,
      BiConsumer<List<Message<byte[]>>, Transaction> ackAll,
      AutoCloseable consumer) {}

  Copy(String[] args, Peer.Job job) {
    this.job = job;
    url = args[1];
    topic = args[2];
    var options = new Peer.Options(args, Set.of());
    to = options.text("--to", null);
    mode = options.choice("--mode", Peer.Mode.class, Peer.Mode.QUEUE);
    subscription = options.text("--subscription", "copy");
    name = options.text("--name", "peer-" + ProcessHandle.current().pid());
    batchSize = options.number("--batch", 100, 1);
    lifetime = options.number("--lifetime", 60, 1);
    abortOneIn = options.number("--abort-one-in", 0, 0);
    random = new Random(options.number("--seed", 1, 0));
    options.refuseTheRest();
    if (to == null || mode == Peer.Mode.CHECKPOINT) {
      throw new Peer.UsageError("copy needs --to, and a queue or a stream");
    }
  }

  int run() throws Exception {
    var policy = TransactionPolicy.builder().timeout(Duration.ofSeconds(lifetime)).build();
    try (var client = PulsarClient.builder().serviceUrl(url).transactionPolicy(policy).build();
        var producer =
            client
                .newProducer(Schema.bytes())
                .topic(to)
                .batchingPolicy(BatchingPolicy.ofDisabled())
                .create()) {
      job.ready();
      while (!job.stopped) {
        Source source = open(client);
        try (var consumer = source.consumer) {
          while (!job.stopped && copyBatch(client, source, producer)) {}
        }
      }
    }
    return 0;
  }

  /** Returns whether the consumer can go on. */
  private boolean copyBatch(PulsarClient client, Source source, Producer<byte[]> producer)
      throws PulsarClientException {
    List<Message<byte[]>> batch = receiveBatch(source, 1 + random.nextInt(batchSize));
    if (batch.isEmpty()) {
      return true;
    }
    say("took", batch.stream().map(Copy::number).toList());
    Transaction transaction = null;
    boolean mayHaveCommitted = false;
    try {
      transaction = client.newTransaction();
      for (var message : batch) {
        var copy = producer.newMessage().value(message.value()).transaction(transaction);
        message.key().ifPresent(copy::key);
        copy.send();
      }
      if (abortOneIn > 0 && random.nextInt(abortOneIn) == 0) {
        transaction.abort();
        say("ended", "given up");
        return false;
      }
      source.ackAll.accept(batch, transaction);
      mayHaveCommitted = true;
      transaction.commit();
      say("ended", "committed");
      return true;
    } catch (Exception e) {
      boolean isAborted = abort(transaction) || !mayHaveCommitted;
      say("ended", isAborted ? "aborted" : "unknown", "error", Peer.describe(e));
      return false;
    }
  }

  /** Returns whether the abort is confirmed. */
  private static boolean abort(Transaction transaction) {
    try {
      if (transaction != null) {
        transaction.abort();
      }
      return true;
    } catch (PulsarClientException e) {
      return transaction.state() == Transaction.State.ABORTED;
    }
  }

  private static List<Message<byte[]>> receiveBatch(Source source, int most)
      throws PulsarClientException {
    var batch = new ArrayList<Message<byte[]>>();
    while (batch.size() < most) {
      var message = source.receiver.receive(Duration.ofMillis(batch.isEmpty() ? 100 : 1));
      if (message == null) {
        break;
      }
      batch.add(message);
    }
    return batch;
  }

  private Source open(PulsarClient client) throws PulsarClientException {
    if (mode == Peer.Mode.QUEUE) {
      var consumer =
          client
              .newQueueConsumer(Schema.bytes())
              .topic(topic)
              .subscriptionName(subscription)
              .subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST)
              .consumerName(name)
              .subscribe();
      return new Source(
          consumer::receive,
          (batch, txn) -> batch.forEach(message -> consumer.acknowledge(message.id(), txn)),
          consumer);
    }
    var consumer =
        client
            .newStreamConsumer(Schema.bytes())
            .topic(topic)
            .subscriptionName(subscription)
            .subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST)
            .consumerName(name)
            .subscribe();
    return new Source(
        consumer::receive,
        (batch, txn) -> consumer.acknowledgeCumulative(batch.getLast().id(), txn),
        consumer);
  }

  private static int number(Message<byte[]> message) {
    return Integer.parseInt(new String(message.value(), StandardCharsets.UTF_8));
  }

  /** At once, since the process may be killed. */
  private void say(Object... namesAndValues) {
    job.print(namesAndValues);
    Peer.OUT.flush();
  }
}
