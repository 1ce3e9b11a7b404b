import java.util.ArrayList;
import java.util.List;
import org.omg.CORBA.UserException;

/** Turns each order into an invoice exactly once, whatever is killed: one commit confirms and sends. */
public final class Worker {
  private final ES.Session session;
  private final String target;
  private long number;

  private Worker(ES.OpenedSession opened, String target) {
    this.session = opened.handle;
    this.number = opened.last_number;
    this.target = target;
  }

  public static void main(String[] arguments) throws Exception {
    Common.run(arguments, 4, "Worker HOST:PORT SOURCE TARGET NAME", service -> {
      // Opening the name fences this worker's former self, and frees the events that it held.
      Worker worker = new Worker(service.open_session(arguments[3], arguments[1]), arguments[2]);
      // settle() makes the outcome of the last commit final. Either its orders are gone and its invoices
      // are queued, or its orders come again; so this worker need not even look at the answer.
      while (true) Common.persist(worker::billSome, () -> worker.session.settle(worker.number));
    });
  }

  private void billSome() throws UserException {
    ES.Received[] orders = session.receive(100, 10_000);
    if (orders.length == 0) return;
    List<Long> confirmed = new ArrayList<>();
    List<ES.Rejection> rejected = new ArrayList<>();
    List<ES.Outgoing> invoices = new ArrayList<>();
    for (ES.Received order : orders) {
      boolean isAny = order.body.discriminator() == ES.EventForm.ANY_FORM;
      String text = isAny ? Common.textOf(order.body.data()) : null;
      if (text == null) {
        rejected.add(new ES.Rejection(order.id, "an order must be a string"));  // a dead letter
        continue;
      }
      ES.Event invoice = new ES.Event();
      invoice.data(Common.anyOf("invoice for " + text));
      invoices.add(new ES.Outgoing(target, "", invoice));
      confirmed.add(order.id);
    }

    ES.Work work = new ES.Work();
    work.number = ++number;
    work.confirmed = confirmed.stream().mapToLong(Long::longValue).toArray();
    work.rejected = rejected.toArray(new ES.Rejection[0]);
    work.sent = invoices.toArray(new ES.Outgoing[0]);
    // An ORB cannot send null for a sequence.
    work.checkpoint = new ES.Checkpoint[0];
    work.databases = new String[0];
    work.finished = new ES.Branch[0];
    session.commit(work);
  }
}
