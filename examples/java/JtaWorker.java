import bitronix.tm.BitronixTransactionManager;
import bitronix.tm.TransactionManagerServices;
import bitronix.tm.resource.ehcache.EhCacheXAResourceProducer;
import bitronix.tm.resource.jdbc.PoolingDataSource;
import bitronix.tm.twopc.PhaseException;
import java.sql.Connection;
import java.sql.PreparedStatement;
import javax.sql.DataSource;
import javax.transaction.Status;

/**
 * Turns each order into a row in PostgreSQL and an invoice, in one JTA transaction that Bitronix coordinates.
 *
 * <p>It needs the table `orders (text text)`, and max_prepared_transactions above 0. Bitronix keeps its
 * decisions in NAME-1.tlog and NAME-2.tlog in the current folder, which must outlast a crash.
 */
public final class JtaWorker {
  public static void main(String[] arguments) throws Exception {
    Common.run(arguments, 5, "JtaWorker HOST:PORT SOURCE TARGET NAME JDBC_URL", service -> {
      String name = arguments[3];
      TransactionManagerServices.getConfiguration()
          .setServerId(name).setLogPart1Filename(name + "-1.tlog").setLogPart2Filename(name + "-2.tlog")
          .setBackgroundRecoveryIntervalSeconds(5).setDisableJmx(true);

      SessionResource events = new SessionResource(service, name, arguments[1]);
      // In spite of its name, this is how Bitronix takes any XAResource that is neither JDBC nor JMS.
      EhCacheXAResourceProducer.registerXAResource("events", events);
      DataSource database = pool(arguments[4]);
      // Starting it runs recovery, which finishes the branches that an earlier run left prepared.
      BitronixTransactionManager manager = TransactionManagerServices.getTransactionManager();

      while (true) {
        try {
          manager.begin();
          manager.getTransaction().enlistResource(events);
          billSome(events, database, arguments[2]);
          manager.commit();
        } catch (Exception error) {
          rollBack(manager);
          rethrowIfPermanent(error);
          System.err.println(error + "; trying again");
          Thread.sleep(500);
        }
      }
    });
  }

  private static void billSome(SessionResource events, DataSource database, String target) throws Exception {
    // The database comes first, so that its being away does not count against any event.
    try (Connection connection = database.getConnection();
        PreparedStatement insert = connection.prepareStatement("insert into orders values (?)")) {
      for (ES.Received order : events.receive(100, 2_000)) {
        boolean isAny = order.body.discriminator() == ES.EventForm.ANY_FORM;
        String text = isAny ? Common.textOf(order.body.data()) : null;
        if (text == null) {
          events.reject(order, "an order must be a string");
          continue;
        }
        insert.setString(1, text);
        insert.executeUpdate();
        events.send(target, Common.anyOf("invoice for " + text));
      }
    }
  }

  private static DataSource pool(String url) {
    PoolingDataSource pool = new PoolingDataSource();
    pool.setUniqueName("database");
    pool.setClassName("org.postgresql.xa.PGXADataSource");
    pool.getDriverProperties().setProperty("url", url);
    pool.setMaxPoolSize(2);
    pool.setTestQuery("select 1");
    pool.setTwoPcOrderingPosition(1);  // prepared last and committed first, so that it holds its locks briefly
    pool.init();
    return pool;
  }

  private static void rollBack(BitronixTransactionManager manager) {
    try {
      if (manager.getStatus() != Status.STATUS_NO_TRANSACTION) manager.rollback();
    } catch (javax.transaction.SystemException error) {
      System.err.println(error + "; recovery will finish the rollback");
    }
  }

  /** Such as being fenced, or a channel that does not exist. */
  private static void rethrowIfPermanent(Throwable error) throws Exception {
    for (Throwable cause = error; cause != null; cause = cause.getCause()) {
      if (cause instanceof ES.Fenced || cause instanceof ES.NoSuchChannel) throw (Exception) cause;
      if (cause instanceof PhaseException) {
        for (Exception each : ((PhaseException) cause).getExceptions()) rethrowIfPermanent(each);
      }
    }
  }
}
