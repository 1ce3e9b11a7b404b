import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.ArrayList;
import java.util.List;
import org.omg.CosEventChannelAdmin.ProxyPushConsumer;

/** Pushes the lines of standard input, ten to a local transaction. */
public final class Supplier {
  public static void main(String[] arguments) throws Exception {
    Common.run(arguments, 2, "Supplier HOST:PORT GROUP/CHANNEL < LINES", service -> {
      ES.EventChannel channel = service.describe(arguments[1]).channel;
      ES.ChannelUtil util = ES.ChannelUtilHelper.narrow(channel.create_util(ES.UtilType.CHANNEL_UTIL));
      ProxyPushConsumer proxy = channel.for_suppliers().obtain_push_consumer();
      proxy.connect_push_supplier(null);

      BufferedReader input = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
      PrintStream output = Common.utf8Output();
      for (int committed = 0; ; ) {
        List<String> lines = readLines(input, 10);
        if (lines.isEmpty()) break;
        Common.Step transaction = () -> {
          util.local_begin(proxy);
          for (String line : lines) proxy.push(Common.anyOf(line));  // held, and invisible to consumers
          util.local_commit(proxy);  // on disk when this returns
        };
        // If only the commit's reply was lost, this sends the lines twice: at least once.
        Common.persist(transaction, () -> util.local_rollback(proxy));
        committed += lines.size();
        output.println("committed " + committed);
      }
      Common.persist(proxy::disconnect_push_consumer, () -> {});
    });
  }

  private static List<String> readLines(BufferedReader input, int limit) throws IOException {
    List<String> lines = new ArrayList<>();
    for (String line; lines.size() < limit && (line = input.readLine()) != null; ) lines.add(line);
    return lines;
  }
}
